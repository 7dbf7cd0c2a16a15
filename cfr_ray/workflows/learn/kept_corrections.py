"""`learn --replace`: making the domain's earlier corrections again, on its new expert."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from cfr_ray.config.command_line import cfr_command
from cfr_ray.data.checking import Checker
from cfr_ray.data.finding import find_files
from cfr_ray.data.labels import OUT_OF_SCOPE, key_of
from cfr_ray.data.location import Location
from cfr_ray.errors import DataError
from cfr_ray.evaluation.record import Record
from cfr_ray.heads.head import HeadKind
from cfr_ray.heads.ledger import Ledger
from cfr_ray.registry.manifest import Domain, Release, StoredCorrections, StoredTraining
from cfr_ray.results import EarlierCorrections
from cfr_ray.stages.answer import TestSet
from cfr_ray.stages.read import reader
from cfr_ray.stages.store import History, NewExpert, store_domain
from cfr_ray.stages.tally import unfixed
from cfr_ray.stages.train import train_experts
from cfr_ray.workflows.learn.checks import CheckedDomain
from cfr_ray.workflows.learn.corrections import correct, corrected_in_closed_form
from cfr_ray.workflows.learn.encoding import encode_domains
from cfr_ray.workflows.learn.flags import LearnFlags
from cfr_ray.workflows.learn.job import Job
from cfr_ray.workflows.learn.objects import ObjectAnswers
from cfr_ray.workflows.learn.plan import plan_expert

_Made = tuple[NewExpert, History, TestSet]
"""The corrected expert, what the corrections add to its history, and the rows to ask it."""


def with_earlier_corrections(
    job: Job, rows: CheckedDomain, old: Domain, new: Domain, draft_of: Callable[[Domain], Release]
) -> tuple[Domain, EarlierCorrections | None]:
    """Return the new domain with the old one's corrections, and how many of them still hold.

    `draft_of` gives the release that a domain would make.
    """
    earlier = [(t, t.corrections) for t in old.trainings if t.corrections]
    if not earlier:
        return new, None
    asked = []
    for training, stored in earlier if rows.settings.train.corrections else ():
        draft = draft_of(new)
        if not stored.rows:
            continue
        if new.by_head and stored.kept:
            made = _from_features(job, draft, new, training, stored)
        else:
            made = _from_file(job, draft, rows, training, stored)
        if made:
            expert, added, given = made
            history, classifies = History.of(new) + added, rows.settings.spec.classifies
            new = store_domain(draft.artifacts, new.name, expert, history, classifies=classifies)
            asked.append(given)
    draft, total = draft_of(new), sum(stored.rows for _, stored in earlier)
    kept = sum(
        len(given.record.names) - len(unfixed(job.context, draft, new.name, given))
        for given in asked
    )
    if kept < total:
        job.warn([_about_lost(new.name, total - kept, total)])
    return new, EarlierCorrections(kept=kept, lost=total - kept)


def _from_features(
    job: Job, draft: Release, new: Domain, training: StoredTraining, stored: StoredCorrections
) -> _Made | None:
    files = draft.artifacts.read(str(stored.kept), f"the corrections of {new.name}")
    record = Record.load(files, files)
    meant = _still_meant(record.references, draft, new, stored)
    if not len(meant):
        return None
    record, rows = record.take(meant), Ledger.load(files).take(meant)
    expert = corrected_in_closed_form(
        job.context.executor, draft, new, record.features, rows, has_head=True, by_head=True
    )
    kept = draft.artifacts.write(record.dump_features() | record.dump_answers() | rows.dump())
    stored = stored.model_copy(update={"rows": len(rows), "kept": kept})
    training = training.model_copy(update={"corrections": stored})
    added = History(len(rows), (training,), (), new.needs_image, 0, None)
    return replace(expert, held_out=new.held_out), added, TestSet(record, lambda: None)


def _from_file(
    job: Job,
    draft: Release,
    replacing: CheckedDomain,
    training: StoredTraining,
    stored: StoredCorrections,
) -> _Made | None:
    """None if their file has gone or changed, or still has rows that were forgotten."""
    if training.forgotten:
        return None
    settings = replacing.settings.model_copy(update={"data": training.settings.data})
    checker = Checker(settings.reading, reader(job.context, settings))
    try:
        rows, _ = checker.domain(find_files(Location.of(training.uri)))
    except DataError:
        return None
    if not len(rows) or rows.checksum != training.checksum:
        return None
    new = draft.require_domain(replacing.name)
    rows = rows.take(_still_meant([each.answers for each in rows], draft, new, stored))
    if not len(rows):
        return None
    domain = replace(
        replacing,
        train=rows,
        test=rows.take(np.empty(0, int)),
        corrects=True,
        objects=ObjectAnswers.of(rows),
    )
    job = replace(job, flags=LearnFlags(extend=True))
    (encoded,) = encode_domains(job, [plan_expert(domain, draft, job.flags)])
    prepared = correct(job, encoded, draft)
    plans = [prepared.training] if prepared.training else []
    expert = prepared.finish(next(train_experts(job.context, domain.name, plans), None))
    longest = int(encoded.train.rows.index["targets"].max())
    added = History(len(rows), (training,), (), bool(rows.index["images"].all()), longest, None)
    return replace(expert, held_out=new.held_out), added, encoded.as_test_set()


def _still_meant(
    references: Sequence[Sequence[str]], draft: Release, new: Domain, stored: StoredCorrections
) -> np.ndarray:
    """The rows to keep. A label that the new rows have dropped or renamed must not come back."""
    readout = draft.readout(new)
    if not readout.labels or stored.new_answers is None:
        return np.arange(len(references))
    allowed = {*map(key_of, (*readout.labels, *stored.new_answers, OUT_OF_SCOPE))}
    labels_in = (readout.head.kind if readout.head else HeadKind()).labels_in
    return np.flatnonzero([allowed >= {*map(key_of, labels_in(each[0]))} for each in references])


def _about_lost(name: str, lost: int, total: int) -> str:
    return (
        f"{name}: {lost:,} of its {total:,} earlier corrections no longer hold. One is lost if its "
        "file is needed and has gone or changed, if the new rows lack its label, or if "
        "train.corrections is 0. To give them again: "
        + cfr_command("learn", f"{name}=FILE", "--extend")
    )
