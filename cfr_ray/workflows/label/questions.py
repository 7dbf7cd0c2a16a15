"""Reading the rows to label, and finding those that must not be sent."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from cfr_ray.config.settings import Settings
from cfr_ray.data.checking import Checker
from cfr_ray.data.rows import Rows
from cfr_ray.data.sources import DomainFiles, Sources
from cfr_ray.data.splits import HELD_OUT, TEST, VALIDATION
from cfr_ray.errors import DataError, InputError
from cfr_ray.inference.expert_set import AUTO
from cfr_ray.runtime.executors import Executors
from cfr_ray.runtime.progress import Progress
from cfr_ray.teacher.endpoint import barred
from cfr_ray.workflows.predict import Predictor
from cfr_ray.workflows.teacher_access import TeacherAccess


@dataclass(frozen=True)
class Questions:
    rows: Rows
    sources: Sources
    splits: dict[str, str]
    """For the rows that are held out, by their place."""

    @classmethod
    def read(cls, files: DomainFiles, settings: Settings, progress: Progress) -> "Questions":
        """Read all of the files' rows. Raises DataError if any is bad, before one is paid for."""
        sources, name = (*files.train, *chain.from_iterable(files.held_out)), files.location.name
        with progress.stage(f"{name}: checking") as advance:
            checker = Checker(settings.reading, advance=advance)
            rows = checker.rows(sources, answers=False)
        if checker.problems or not len(rows):
            problems = checker.problems.texts()
            raise DataError("\n".join(problems) or f"{files.location}: has no rows.")
        progress.note(f"{name}: read {checker.usage.summary}")
        unread = [f"{files.location}: not read: {', '.join(files.unread[:10])}."]
        progress.warn(checker.warnings + unread * bool(files.unread))
        splits = {
            sample.place: split
            for split, own in _held_out(files, checker)
            for sample in Checker(settings.reading).rows(own, answers=False)
        }
        return cls(rows, sources, splits)


def _held_out(files: DomainFiles, checker: Checker) -> Iterator[tuple[str, Sources]]:
    for split in (each for each in HELD_OUT if checker.usage.marked[each]):
        yield split, tuple(replace(source, marked=split) for source in files.train)
    for position, sources in enumerate(files.held_out):
        yield (VALIDATION if position else TEST), sources


def refuse_barred(access: TeacherAccess, name: str) -> None:
    if barred(access.settings, name, access.merged_into):
        raise InputError(f"teacher.barred keeps {name} from the teacher, so nothing was sent.")


def nearest_to_barred(
    access: TeacherAccess, files: DomainFiles, executors: Executors, progress: Progress
) -> set[int]:
    """Return the positions of the rows that the router places nearest to a barred domain."""
    release, settings = access.newest, access.settings
    domains = release.manifest.domains if release else ()
    names = {each.name for each in domains if barred(settings, each.name, access.merged_into)}
    if not (release and names):
        return set()
    release = release.with_settings(access.requested)
    lines = Predictor(access.home, release, executors, progress).answers(
        files, AUTO, route_only=True
    )
    return {
        position
        for position, line in enumerate(lines)
        if not line["scores"] or max(line["scores"], key=line["scores"].get) in names
    }
