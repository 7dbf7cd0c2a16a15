"""`cfr inbox`: what in a server's log needs a person, and the files to learn from."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.fields.columns import Columns
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.to_sample import to_sample
from cfr_ray.data.fields.usage import Usage
from cfr_ray.data.image_files import ImageFiles
from cfr_ray.data.layouts.base import Dialogue
from cfr_ray.data.layouts.table import read_layout
from cfr_ray.data.location import Location
from cfr_ray.data.sources import Source, check_name
from cfr_ray.errors import DataError, InputError
from cfr_ray.feedback.inbox.cases import Case
from cfr_ray.feedback.inbox.rows import row_of, spreadsheet
from cfr_ray.feedback.inbox.sorting import sort_cases
from cfr_ray.feedback.log.folder import FEEDBACK, LogFolder, Segment
from cfr_ray.feedback.log.lines import FORMAT, Written, dump_line
from cfr_ray.registry.manifest import Release
from cfr_ray.results import Group, Inbox


def inbox(
    log: Location, agent: str, release: Release, out: Location | None, days: float | None
) -> Inbox:
    if days is not None and not 0 < days < math.inf:
        raise InputError("--days must be a number above 0.")
    if out and (out.is_file() or any(out.entries())):
        raise InputError(
            f"{out} exists and is not an empty folder. It may hold answers that were filled in, so "
            "give --out another."
        )
    found = sort_cases(LogFolder(log), agent, release, days)
    summary = found.summary()
    if out is None:
        return summary
    writer = _Files(LogFolder(log), out, agent, release)
    files = {
        name: file
        for name, cases in found.corrections.items()
        if (file := writer.write(f"corrections/{check_name(name, 'domain')}", cases)[0])
    }
    most = release.manifest.defaults.train.corrections
    writer.warnings += [
        f"{name} has over {most:,} corrections, which `learn` would take for new data. Pass it "
        f"--set train.corrections={count}."
        for name, count in summary.corrections.items()
        if count > most
    ]
    groups = [writer.group(group, found.groups[group.name]) for group in summary.groups]
    labelled_file = writer.write("groups/labelled", found.labelled)[0]
    writer.note_in_the_log()
    written = {"files": files, "groups": groups, "labelled_file": labelled_file}
    return summary.model_copy(update=written | {"warnings": summary.warnings + writer.warnings})


@dataclass
class _Files:
    log: LogFolder
    out: Location
    agent: str
    release: Release
    warnings: list[str] = field(default_factory=list)
    _written: list[Written] = field(default_factory=list)
    _copied: set[str] = field(default_factory=set)

    def group(self, group: Group, cases: Sequence[Case]) -> Group:
        file, sheet = self.write(f"groups/{group.name}", cases, with_sheet=True)
        return group.model_copy(update={"file": file, "sheet": sheet})

    def write(
        self, stem: str, cases: Sequence[Case], *, with_sheet: bool = False
    ) -> tuple[str | None, str | None]:
        """Return the JSON Lines file and the spreadsheet, where they were written."""
        file, sheet = self.out / f"{stem}.jsonl", self.out / f"{stem}.xlsx"
        if not (cases := self._usable(cases, file)):
            return None, None
        rows = (json.dumps(row_of(case), ensure_ascii=False) for case in cases)
        file.write("".join(f"{row}\n" for row in rows).encode())
        try:
            if with_sheet:
                sheet.write(spreadsheet(cases))
        except DataError as error:
            self.warnings.append(f"{sheet.name} is not written: {error}. Fill in {file.name}.")
            with_sheet = False
        domains = self.release.manifest.domains
        written = Written(
            format=FORMAT,
            kind="written",
            agent=self.agent,
            time=time.time(),
            files=(str(file), str(sheet)),
            rows=tuple(case.key for case in cases if case.answer),
            trainings=tuple(each.checksum for domain in domains for each in domain.trainings),
        )
        self._written.append(written)
        return str(file), str(sheet) if with_sheet else None

    def note_in_the_log(self) -> None:
        """So that a later inbox knows which rows a release has learned."""
        try:
            if self._written:
                Segment(self.log, FEEDBACK).append(b"".join(map(dump_line, self._written)))
        except OSError as error:
            self.warnings.append(
                f"{self.log.root} cannot be written ({error}), so these corrections may stay in "
                "the inbox after they are learned."
            )

    def _usable(self, cases: Sequence[Case], file: Location) -> list[Case]:
        """Those that `learn` reads as they were asked. A caller's text may look like a path."""
        classifies = self.release.manifest.settings.spec.classifies
        columns = Columns(DataSettings(question="" if classifies else None))
        usable, images = [], ImageFiles(Source(file), None)
        for case in cases:
            try:
                self._copy_images(case)
                row = Row(row_of(case), columns, Usage(), file.name, cells=False)
                dialogue = read_layout(row)
                assert isinstance(dialogue, Dialogue)
                sample = to_sample(row, dialogue, images, 0, answers=bool(case.answer))
                if len(sample.images) != len(case.request.images):
                    raise DataError("its text names an image file, which `learn` would read")
                usable.append(case)
            except DataError as error:
                self.warnings.append(f"{file.name}: left out {case.request.id}: {error}.")
        return usable

    def _copy_images(self, case: Case) -> None:
        for name in set(case.request.images) - self._copied:
            try:
                data = self.log.image(name).read()
            except FileNotFoundError:
                raise DataError("its image has left the log") from None
            (self.out / "images" / name).write(data)
            self._copied.add(name)
