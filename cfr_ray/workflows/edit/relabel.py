"""`relabel`: renaming, joining and removing a domain's labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

from threadpoolctl import threadpool_limits

from cfr_ray.config.command_line import cfr_command
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.data.labels import OUT_OF_SCOPE, SEPARATOR, joined_labels, key_of, labels_in
from cfr_ray.data.sample import check_text
from cfr_ray.errors import InputError
from cfr_ray.evaluation.record import Record
from cfr_ray.heads.ledger import Ledger
from cfr_ray.heads.moments import HeadMoments
from cfr_ray.registry.manifest import Domain, Release, StoredTest, StoredTraining
from cfr_ray.registry.review import Verdict
from cfr_ray.registry.scoring import read_record
from cfr_ray.registry.store import CHALLENGER, Registry
from cfr_ray.routing.moments import dump_moments, load_moments
from cfr_ray.routing.pins import dump_pins, load_pins
from cfr_ray.runtime.executor import Executor
from cfr_ray.runtime.locks import changing
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.store import History, NewExpert, store_domain
from cfr_ray.stages.unlearn import without_refused_centres
from cfr_ray.workflows.revise import apply, with_domain

Changes = Sequence[str | Mapping[str, str | None]]
"""Each is `OLD=NEW`, or a mapping from old to new. An empty or missing new label removes one."""


@dataclass(frozen=True)
class _Renaming:
    new_names: Mapping[str, str]
    """By the `key_of` the old label. All apply at once, so two labels can swap."""
    several: bool

    def label(self, old: str) -> str:
        return self.new_names.get(key_of(old), old)

    def answer(self, old: str) -> str:
        labels = map(self.label, labels_in(old) if self.several else [old])
        return joined_labels(each for each in labels if each != OUT_OF_SCOPE) or OUT_OF_SCOPE

    def record(self, record: Record) -> Record:
        references = []
        for accepted in record.references:
            left = [each for each in map(self.answer, accepted) if each != OUT_OF_SCOPE]
            references.append([*dict.fromkeys(left)] or [OUT_OF_SCOPE])
        return replace(record, references=references)


def relabel(
    registry: Registry,
    name: str,
    changes: Changes,
    requested: RequestedSettings,
    executor: Executor,
    progress: Progress,
) -> tuple[Release, Verdict]:
    with changing(registry):
        base = registry.release(CHALLENGER)
        domain = base.require_domain(name)
        renaming = _renaming(base, domain, changes)
        history = replace(
            History.of(domain),
            trainings=tuple(_training(base, name, each, renaming) for each in domain.trainings),
            tests=tuple(_test(base, name, each, renaming) for each in domain.tests),
        )
        expert = _expert(base, domain, renaming)
        new = store_domain(base.artifacts, name, expert, history, classifies=False)
        change = with_domain(f"relabel {name}", base, new, requested)
        return apply(registry, change, executor, progress)


def _renaming(base: Release, domain: Domain, changes: Changes) -> _Renaming:
    """Raises InputError for a change that cannot be meant."""
    readout = base.readout(domain)
    if not readout.labels:
        raise InputError(
            f"{domain.name} has neither a head nor a closed set, so it has no labels to change. "
            "Change the answers in its rows, and learn them with --replace."
        )
    known = {key_of(label): label for label in readout.labels}
    several, new_names = bool(readout.head and readout.head.kind.several), dict[str, str]()
    for old, new in _pairs(changes, lambda label: key_of(label) in known):
        if key_of(old) not in known:
            close = get_close_matches(key_of(old), known, 1)
            hint = f"Did you mean {known[close[0]]!r}?" if close else _listed(readout.labels)
            raise InputError(f"{domain.name} has no answer {old!r:.80}. {hint}")
        if new_names.setdefault(key_of(old), new or OUT_OF_SCOPE) != (new or OUT_OF_SCOPE):
            raise InputError(f"{old!r:.80} is given two new names. A label cannot be split.")
        if several and SEPARATOR in new:
            raise InputError(f"{new!r:.80}: a comma and a space divide {domain.name}'s labels.")
        check_text(new)
    staying = {key: label for key, label in known.items() if key not in new_names}
    staying[key_of(domain.none or OUT_OF_SCOPE)] = OUT_OF_SCOPE
    new_names = {old: staying.setdefault(key_of(new), new) for old, new in new_names.items()}
    if all(known[old] == new for old, new in new_names.items()):
        raise InputError("Give at least one change, as OLD=NEW to rename or OLD= to remove.")
    if set(staying.values()) == {OUT_OF_SCOPE}:
        raise InputError(f"That removes every answer. Run: {cfr_command('forget', domain.name)}")
    return _Renaming(new_names, several)


def _pairs(changes: Changes, is_known: Callable[[str], bool]) -> list[tuple[str, str]]:
    pairs = []
    for change in changes:
        if not isinstance(change, str):
            pairs += [(old.strip(), (new or "").strip()) for old, new in change.items()]
            continue
        # A label may itself hold an equals sign.
        cuts = (at for at, character in enumerate(change) if character == "=")
        splits = [(change[:at].strip(), change[at + 1 :].strip()) for at in cuts]
        if not splits:
            raise InputError(f"{change!r:.80}: write OLD=NEW to rename, or OLD= to remove.")
        pairs.append(next((pair for pair in splits if is_known(pair[0])), splits[0]))
    return pairs


def _listed(labels: Sequence[str]) -> str:
    return f"It has: {', '.join(labels[:20])}{', …' if len(labels) > 20 else '.'}"


def _expert(base: Release, domain: Domain, renaming: _Renaming) -> NewExpert:
    """A removed label's rows stay in the head as out of scope, so such questions are refused."""
    readout, routing, files = (
        base.readout(domain),
        base.moments(domain).read(),
        base.head_files(domain),
    )
    shown = {choice: renaming.label(readout.shown(choice)) for choice in readout.choices}
    readout = replace(readout, renamed={old: new for old, new in shown.items() if old != new})
    ledger = Ledger.load(files).relabelled(renaming.answer)
    moments, ledger = without_refused_centres(load_moments(routing), ledger)
    head_files = None
    if sums := HeadMoments.load(files):
        sums = sums.relabelled(renaming.label)
        head_files = sums.dump() | ledger.dump()
        with threadpool_limits(1):
            readout = replace(readout, head=sums.solve()) if readout.head else readout
    weights = base.expert(domain).read() if domain.is_trained else None
    routing = dump_moments(moments) | dump_pins([load_pins(routing)])
    return NewExpert(weights, readout, routing, domain.held_out, head_files)


def _test(base: Release, name: str, stored: StoredTest, renaming: _Renaming) -> StoredTest:
    record = renaming.record(read_record(base, name, stored))
    return stored.model_copy(update={"answers": base.artifacts.write(record.dump_answers())})


def _training(
    base: Release, name: str, training: StoredTraining, renaming: _Renaming
) -> StoredTraining:
    """Its corrections get the new labels too, since `--replace` makes them again."""
    if stored := training.corrections:
        added = stored.new_answers and tuple(map(renaming.label, stored.new_answers))
        stored = stored.model_copy(update={"new_answers": added})
    if stored and stored.kept:
        files = base.artifacts.read(stored.kept, f"the corrections of {name}")
        files |= renaming.record(Record.load(files, files)).dump_answers()
        files |= Ledger.load(files).relabelled(renaming.answer).dump()
        stored = stored.model_copy(update={"kept": base.artifacts.write(files)})
    return training.model_copy(
        update={"corrections": stored, "relabelled": training.relabelled + 1}
    )
