"""The inbox's cases as files that `learn` reads."""

import json
import time
from collections.abc import Collection, Sequence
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
from cfr_ray.data.sample import MODEL_LABELLED
from cfr_ray.data.sources import Source, check_name
from cfr_ray.errors import DataError
from cfr_ray.feedback.inbox.cases import Case
from cfr_ray.feedback.inbox.rows import row_of, spreadsheet
from cfr_ray.feedback.inbox.sorting import sort_cases
from cfr_ray.feedback.inbox.viewer import Viewer
from cfr_ray.feedback.log.folder import FEEDBACK, LogFolder, Segment
from cfr_ray.feedback.log.lines import FORMAT, Written, dump_line
from cfr_ray.registry.manifest import Release

UNGROUPED_STEM = "groups/labelled"


def write_for_learning(
    folder: LogFolder,
    agent: str,
    release: Release,
    out: Location,
    viewer: Viewer | None,
    *,
    domain: str | None = None,
    rows: Collection[tuple[str, int]] | None = None,
) -> tuple[str | None, int, list[str]]:
    """Write a `domain`'s corrections, or else those of `rows` that have an answer and no domain.

    Return the file, which is None if no row is left, its number of rows, and any warnings.
    The rows leave the inbox once a release has learned the file from that path.
    """
    found = sort_cases(folder, agent, release, viewer=viewer)
    if rows is None:
        cases = found.corrections.get(domain or "", [])
    else:
        wanted = set(rows)
        cases = [case for case in found.without_domain if case.answer and case.key in wanted]
    files = InboxFiles(folder, out, agent, release)
    file, _ = files.write("rows", cases)
    files.note_in_the_log()
    return file, files.rows, files.warnings


def corrections_stem(domain: str) -> str:
    return f"corrections/{check_name(domain, 'domain')}"


def labelled_stem(labelled: Sequence[Case]) -> str:
    """Return where a group's labelled rows go.

    The name comes from a row, because a group's number changes as requests arrive. So a command
    that was printed earlier never learns another group.
    """
    identity, index = min(labelled, key=lambda case: case.said_at).key
    return f"groups/labelled-{identity[-8:]}-{index}"


def _mark(case: Case) -> dict[str, bool]:
    return {MODEL_LABELLED: True} if case.model_answer else {}


@dataclass
class InboxFiles:
    """Writes cases under `out`, with their images."""

    log: LogFolder
    out: Location
    agent: str
    release: Release
    warnings: list[str] = field(default_factory=list)
    rows: int = 0
    """How many have been written."""
    _written: list[Written] = field(default_factory=list)
    _copied: set[str] = field(default_factory=set)

    def write(
        self, stem: str, cases: Sequence[Case], *, with_sheet: bool = False
    ) -> tuple[str | None, str | None]:
        """Return the JSON Lines file and the spreadsheet, where they were written."""
        file, sheet = self.out / f"{stem}.jsonl", self.out / f"{stem}.xlsx"
        if not (cases := self._usable(cases, file)):
            return None, None
        self.rows += len(cases)
        rows = (json.dumps(row_of(case) | _mark(case), ensure_ascii=False) for case in cases)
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
