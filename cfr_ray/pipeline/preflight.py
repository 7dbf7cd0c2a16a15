"""Everything that can refuse a `learn`, done before anything trains."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from cfr_ray.data.checking import Checker
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sources import DomainFiles, check_name, find_files, split_argument
from cfr_ray.errors import DataError, InputError, SettingsError
from cfr_ray.method import Files, Method
from cfr_ray.progress import Progress
from cfr_ray.registry.artifacts import checksum
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.settings import Settings

# These decide how a training runs, not what it learns.
_OPERATIONAL = {
    "workers",
    "deepspeed",
    "zero_stage",
    "micro_batch_size",
    "gradient_checkpointing",
    "checkpoint_minutes",
}


@dataclass(frozen=True)
class Options:
    replace: bool = False
    extend: bool = False
    skip_bad_rows: bool = False
    adapter: Files | None = None


@dataclass(frozen=True)
class CheckedDomain:
    name: str
    settings: Settings
    files: DomainFiles
    train: Rows
    test: Rows
    fingerprint: str
    skipped_rows: Mapping[str, int]

    def is_in(self, known: Domain | None, options: Options) -> bool:
        """Whether learning it again would change nothing."""
        prints = [training.fingerprint for training in known.trainings] if known else []
        return prints == [self.fingerprint] if options.replace else self.fingerprint in prints

    def tests_differ_from(self, known: Domain) -> bool:
        stored = {(test.checksum, test.data.scorer) for test in known.tests}
        return (
            bool(len(self.test)) and (self.test.checksum, self.settings.data.scorer) not in stored
        )


def read_adapter(folder: Location) -> Files:
    try:
        names = ("adapter_config.json", "adapter_model.safetensors")
        return {name: (folder / name).read() for name in names}
    except OSError:
        raise InputError(
            f"--adapter {folder}: expected a folder with {' and '.join(names)}."
        ) from None


def locate(arguments: Sequence[str | os.PathLike[str]], options: Options) -> dict[str, DomainFiles]:
    if not arguments:
        raise InputError("Nothing to learn: give at least one [NAME=]DATA.")
    if options.extend and (options.replace or options.adapter):
        raise InputError("--extend goes with neither --replace nor --adapter.")
    if options.adapter and len(arguments) > 1:
        raise InputError("--adapter enrols one expert, so give one domain.")
    located: dict[str, DomainFiles] = {}
    for name, location in map(split_argument, arguments):
        files = find_files(location)
        if check_name(name, "domain") in located:
            raise InputError(f"Two domains are named {name}. Name each with NAME=DATA.")
        located[name] = files
    return located


def check_domains(
    located: Mapping[str, DomainFiles],
    by_domain: Mapping[str, Settings],
    method: Method,
    options: Options,
    progress: Progress,
) -> tuple[list[CheckedDomain], list[str]]:
    """Return the domains and the warnings, or raise with the problems of all of them."""
    domains, warnings, refusals = [], [], []
    for name, files in located.items():
        settings = by_domain[name]
        if settings.train.deepspeed and not find_spec("deepspeed"):
            raise SettingsError("train.deepspeed: DeepSpeed is not installed here.")
        with progress.stage(f"{name}: checking") as advance:
            checker = Checker(settings.reading, method.inspect, advance)
            train, test = checker.domain(files)
        try:
            checker.insist(skip_bad_rows=options.skip_bad_rows)
        except DataError as error:
            refusals.append(str(error))
        skipped = checker.problems.bad_rows
        warnings += checker.warnings + [f"Skipped {text}" for text in checker.problems.texts()]
        fingerprint = _fingerprint(train, settings, options)
        domains.append(CheckedDomain(name, settings, files, train, test, fingerprint, skipped))
    if refusals:
        raise DataError("\n".join(refusals))
    return domains, warnings


def refuse_conflict(domain: CheckedDomain, base: Release | None, options: Options) -> None:
    known = base.manifest.domain(domain.name) if base else None
    if known is None:
        if options.extend:
            raise InputError(f"{domain.name} is not learned yet, so it cannot be extended.")
        return
    if domain.is_in(known, options) or options.replace:
        return
    same_rows = domain.train.checksum in {training.checksum for training in known.trainings}
    if same_rows:
        raise InputError(
            f"{domain.name} is already learned from these rows, with other training settings. "
            "Pass --replace to train it again."
        )
    if not options.extend:
        raise InputError(
            f"{domain.name} is already learned from other data ({known.trainings[-1].uri}) than "
            f"{domain.files.location} holds now. Pass --replace to train it afresh, --extend to "
            "add this data, or choose another name with NAME=DATA."
        )


def _fingerprint(train: Rows, settings: Settings, options: Options) -> str:
    # Defaults are left out, so that a setting added later changes no stored fingerprint.
    recipe: object = settings.model_dump(
        include={"expert", "lear", "train"}, exclude={"train": _OPERATIONAL}, exclude_defaults=True
    )
    if options.adapter:
        recipe = checksum(options.adapter)
    return hashlib.sha256(json.dumps([train.checksum, recipe], sort_keys=True).encode()).hexdigest()
