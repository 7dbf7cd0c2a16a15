"""The Python API. The commands are thin over it.

Ray, MLflow and torch take seconds to import, so each method imports only what it needs.
"""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from cfr_ray.config.files import Config
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.data.image_files import ImageInput, picture_of, with_pages
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Turn, question_sample
from cfr_ray.data.sources import check_name
from cfr_ray.errors import InputError
from cfr_ray.inference.runner import Sampling
from cfr_ray.registry.home import Home
from cfr_ray.results import (
    Answer,
    Check,
    Collected,
    Comparison,
    Evaluation,
    Exported,
    Forgotten,
    Inbox,
    Merged,
    MergeSuggestions,
    Predictions,
    Purge,
    Released,
    Releases,
    Report,
    Status,
    Upgraded,
)
from cfr_ray.runtime.progress import Progress
from cfr_ray.workflows.advice import advises_for_itself
from cfr_ray.workflows.inputs import Data, Inputs, is_named_as
from cfr_ray.workflows.key_results import Erased, Keys, NewKey
from cfr_ray.workflows.label.result import Labelled
from cfr_ray.workflows.schema import Schema, constraint_of, schema_of

if TYPE_CHECKING:
    from cfr_ray.registry.manifest import Release
    from cfr_ray.registry.releases import ReleaseReader
    from cfr_ray.registry.review import Verdict
    from cfr_ray.registry.store import Registry
    from cfr_ray.runtime.executors import Executors
    from cfr_ray.workflows.teacher_access import TeacherAccess

StrPath = str | os.PathLike[str]


@advises_for_itself
class Agent:
    """One backbone and all that it has learned.

    `home` defaults to MLFLOW_TRACKING_URI, then CFR_HOME, then ./cfr-home. `progress` shows bars
    on standard error. `overrides` are settings by dotted key, as in `{"train.epochs": 2}`.

    Within `with Agent(...) as agent:`, a Ray that a call starts stays up for the next.
    """

    def __init__(
        self, name: str = "default", home: StrPath | None = None, *, progress: bool = False
    ) -> None:
        self.name = check_name(name, "agent")
        self._home = Home.find(home)
        self._shows_progress = progress

    def __enter__(self) -> Self:
        self._executors.kept.append(ExitStack())
        return self

    def __exit__(self, *_: object) -> None:
        self._executors.kept.pop().close()

    @property
    def home(self) -> Path | None:
        """The folder that holds the agent, or None if a tracking server does."""
        return None if self._home.server else self._home.folder

    def learn(
        self,
        *data: Data,
        config: Config = None,
        overrides: Mapping[str, Any] | None = None,
        adapter: StrPath | None = None,
        replace: bool = False,
        extend: bool = False,
        skip_bad_rows: bool = False,
        new_answers: bool = False,
        teacher: str | None = None,
    ) -> Released:
        """Learn each `[NAME=]DATA` or `{"name": rows}` in order, with one release each.

        `new_answers` lets `extend` add a label that looks like a known one, mistyped.
        `teacher` is the URL of the API that the scorer `judge` asks, here and in other methods.
        """
        requested = RequestedSettings.of(config, overrides).for_command("learn")
        from cfr_ray.workflows.call_settings import CallSettings
        from cfr_ray.workflows.learn.flags import LearnFlags, read_adapter
        from cfr_ray.workflows.learn.steps import learn

        files = None if adapter is None else read_adapter(Location.of(adapter))
        flags = LearnFlags(replace, extend, skip_bad_rows, files, new_answers)
        with Inputs() as inputs, self._judging(teacher, requested) as progress:
            located = inputs.domains(data)
            flags.check(len(located))
            with self._executors.for_call() as executor:
                call = CallSettings.of(self._registry.head(), requested, executor.has_gpu)
                done = learn(self._registry, located, call, flags, executor, progress)
        if not done.learned:
            requested.refuse_unkept(done.release.manifest.defaults)
        return self._released(
            done.release,
            done.verdict,
            lasting=_lasting(requested, done.release),
            learned=done.learned,
            why=done.why,
            warnings=done.warnings,
            corrections=done.corrections,
            earlier_corrections=done.earlier_corrections,
            read_as={name: usage.read_as for name, usage in done.usages.items()},
            ignored={name: usage.ignored for name, usage in done.usages.items()},
        )

    def ask(
        self,
        text: str | Sequence[Mapping[str, Any]] = "",
        images: ImageInput | Sequence[ImageInput] = (),
        *,
        system: str | None = None,
        expert: str = "auto",
        release: int | str = "champion",
        max_tokens: int | None = None,
        schema: Schema = None,
        force: bool = False,
        min_confidence: float | None = None,
    ) -> Answer:
        """Answer one question, or the last of OpenAI's `messages`. The models stay loaded.

        Images are paths, bytes or PIL images. With `schema`, the answer is JSON that fits it.
        `force` has an expert answer even what is unfamiliar or lacks its image.
        `min_confidence` takes the place of `router.min_confidence`.
        """
        from cfr_ray.inference.request import Request

        if max_tokens is not None and max_tokens < 1:
            raise InputError("max_tokens must be at least 1.")
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise InputError("min_confidence must be from 0 to 1.")
        pictures = [picture_of(image) for image in _listed(images)]
        sampling = Sampling(max_tokens, constraint=constraint_of(schema))
        if isinstance(text, str):
            sample, left_out = question_sample(text, pictures), list[str]()
        elif pictures:
            raise InputError("With a list of messages, give the images within them.")
        else:
            from cfr_ray.serving.api.messages import sample_of

            sample, left_out = sample_of(text, picture_of)
        if system:
            sample = dataclasses.replace(sample, turns=(Turn.of("system", [system]), *sample.turns))
        sample, chosen = with_pages(sample), self._release(release)
        experts = chosen.expert_set()
        request = Request(
            sample,
            experts,
            expert,
            sampling,
            warnings=left_out,
            force=force,
            min_confidence=min_confidence,
        )
        request.expert_set.require(expert)
        with (here := self._executors.here).lock:
            here.model(chosen.manifest.settings).engine.run([request])
        return request.answer()

    @overload
    def predict(self, data: Data, out: StrPath, **options: Any) -> Predictions: ...

    @overload
    def predict(self, data: Data, out: None = None, **options: Any) -> list[dict[str, Any]]: ...

    def predict(  # type: ignore[misc]
        self,
        data: Data,
        out: StrPath | None = None,
        *,
        expert: str = "auto",
        route_only: bool = False,
        release: int | str = "champion",
        overrides: Mapping[str, Any] | None = None,
        schema: Schema = None,
        force: bool = False,
    ) -> Predictions | list[dict[str, Any]]:
        """Answer every row in input order: into `out` or, without one, as a list."""
        from cfr_ray.workflows.predict import Predictor

        requested = RequestedSettings.of(None, overrides).for_command("predict")
        chosen = self._release(release)
        requested.refuse_other_domains([domain.name for domain in chosen.manifest.domains])
        chosen, sampling = (
            chosen.with_settings(requested),
            Sampling(constraint=constraint_of(schema)),
        )
        with Inputs() as inputs:
            files = inputs.one(data)[1]
            predictor = Predictor(
                self._home, chosen, self._executors, self._progress(), sampling, requested, force
            )
            if out is not None:
                return predictor.write(files, Location.of(out), expert, route_only=route_only)
            rows = list(predictor.answers(files, expert, route_only=route_only))
        for warning in predictor.progress.warnings:
            warnings.warn(warning, stacklevel=3)
        return rows

    def label(
        self,
        data: Data,
        out: StrPath,
        *,
        teacher: str,
        system: str | None = None,
        schema: Schema = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> Labelled:
        """Have the API at the URL `teacher` answer each row, into a .jsonl file for `learn`.

        `system` and `schema` instruct the teacher, and are not written into the rows.
        A second call asks only for the rows that are `left`. The agent need not exist.
        """
        from cfr_ray.workflows.label.steps import LabelRequest, label

        access = self._access(RequestedSettings.of(None, overrides).for_command("label"))
        with Inputs() as inputs:
            name, files = inputs.one(data)
            is_named = is_named_as(data, name)
            request = LabelRequest(
                name, is_named, files, Location.of(out), system, schema_of(schema)
            )
            return label(access, teacher, request, self._executors, self._progress())

    def serve(
        self,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        release: int | str = "champion",
        overrides: Mapping[str, Any] | None = None,
        upstream: str | None = None,
        route_prefix: str | None = None,
        log: StrPath | None = None,
        learn: bool = False,
        config: Config = None,
        teacher: str | None = None,
    ) -> AbstractContextManager[str]:
        """Run the endpoint within a `with` block, which gets its URL. Port 0 is any free one.

        With `upstream`, the vLLM server at that URL generates, and no backbone is loaded.
        `route_prefix` is `/` by default, or `/NAME` where another application has that.
        With `log`, that folder or URI keeps each request and its answer, for `inbox`.
        With `learn`, it takes fine-tuning jobs.
        With `teacher`, the endpoint at that URL answers what the agent cannot, and teaches it.
        With either, a new agent begins empty, from `config`.
        """
        from cfr_ray.serving.server import running

        changed = dict(overrides or {}) | ({} if upstream is None else {"serve.upstream": upstream})
        changed |= {} if log is None else {"serve.log": os.fspath(log)}
        changed |= {"serve.learn": True} if learn else {}
        RequestedSettings.of(None, changed).for_command("serve").refuse_without_teacher(teacher)
        endpoint = None
        if teacher is not None:
            endpoint = self._access(RequestedSettings.of(config, changed)).endpoint(teacher)
        if learn or (endpoint and not self._home.is_export) or config is not None:
            from cfr_ray.workflows.begin import begin

            requested = RequestedSettings.of(config)
            with self._executors.for_call() as executor:
                changed = begin(self._registry, requested, executor, self._progress()) | changed
        if endpoint:
            changed["teacher.barred"] = endpoint.settings.barred
        self._executors.here.close()  # The server may need the GPU.
        return running(
            self._home, self.name, str(release), changed, host, port, route_prefix, teacher
        )

    def inbox(
        self,
        log: StrPath,
        *,
        out: StrPath | None = None,
        days: float | None = None,
        release: int | str = "challenger",
    ) -> Inbox:
        """What in a server's log needs a person, given what `release` knows. No model is loaded.

        `out` is a new folder for files that `learn` takes. `days` reads only the latest requests.
        """
        from cfr_ray.workflows.inbox import inbox

        folder = None if out is None else Location.of(out)
        return inbox(Location.of(log), self.name, self._release(release), folder, days)

    def erase_user(self, log: StrPath, user: str, *, out: StrPath | None = None) -> Erased:
        """Delete from a log the requests that gave this `user`, with their images and feedback.

        First, the rows that were learned from them are written for `forget(rows=...)`, to the new
        folder `out` or else to `./erased-TIME`.
        """
        from cfr_ray.workflows.erase.steps import erase_user

        folder = None if out is None else Location.of(out)
        return erase_user(self._home, self.name, Location.of(log), str(user), folder)

    def add_key(
        self,
        name: str,
        *,
        scopes: str | Sequence[str] = "ask",
        domains: str | Sequence[str] | None = None,
        rate_limit: int | None = None,
        no_teacher: bool = False,
    ) -> NewKey:
        """Make an API key for this agent's servers. The result has the only copy of it.

        `scopes` are some of ask, feedback, learn and admin. With `domains`, it reaches only those.
        Either may be one string with commas. `rate_limit` is in requests a minute.
        With `no_teacher`, its requests never go to a teacher.
        """
        from cfr_ray.workflows.keys import add_key

        return add_key(self._registry, name, scopes, domains, rate_limit, no_teacher)

    def keys(self) -> Keys:
        """The stored keys' names and limits."""
        from cfr_ray.workflows.keys import list_keys

        return list_keys(self._registry)

    def remove_key(self, name: str) -> Keys:
        """End a key, and return those that are left. Removing the last does not open a server."""
        from cfr_ray.workflows.keys import remove_key

        return remove_key(self._registry, name)

    def turn_keys_off(self) -> Keys:
        """Let the servers answer with no key again, once every key has been removed."""
        from cfr_ray.workflows.keys import turn_keys_off

        return turn_keys_off(self._registry)

    def evaluate(
        self,
        *data: Data,
        release: int | str = "champion",
        orders: int | str | None = None,
        overrides: Mapping[str, Any] | None = None,
        rows: StrPath | None = None,
        teacher: str | None = None,
    ) -> Evaluation:
        """The metric matrix of a release, or its accuracy on new `[NAME=]DATA`.

        `orders` is "all" or a number of learning orders to try. `overrides` may change scorers.
        `rows` is a .jsonl or .csv file, which gets each test row with its answer and score.
        """
        command = "evaluate DATA" if data else "evaluate"
        requested = RequestedSettings.of(None, overrides).for_command(command)
        chosen, progress = self._release(release), self._progress()
        from cfr_ray.evaluation.verdicts import judged_by

        with judged_by(judge := self._access(requested).judge(teacher, progress)):
            evaluation = self._evaluate(data, chosen, orders, requested, rows, progress)
        if teacher is not None and not judge.was_used:
            progress.warn(["The teacher was not asked. To use it, pass --set data.scorer=judge."])
        warned = [*dict.fromkeys(evaluation.warnings + progress.warnings)]
        return evaluation.model_copy(update={"warnings": warned})

    def compare(
        self,
        *data: Data,
        config: Config = None,
        overrides: Mapping[str, Any] | None = None,
        replay_rows: int = 20,
        skip_bad_rows: bool = False,
        methods: str | Sequence[str] | None = None,
        learning_rates: str | Sequence[float] | None = None,
    ) -> Comparison:
        """Measure the method and its alternatives on these domains. No release is made.

        `methods` are names, or "all". Each takes the best of `learning_rates` on validation rows.
        Either may be one string with commas.
        """
        requested = RequestedSettings.of(config, overrides).for_command("compare")
        from cfr_ray.compare.comparison import compare
        from cfr_ray.workflows.learn.flags import LearnFlags

        flags = LearnFlags(skip_bad_rows=skip_bad_rows)
        with Inputs() as inputs, self._executors.for_call() as executor:
            located = inputs.domains(data)
            return compare(
                self._registry,
                located,
                requested,
                flags,
                replay_rows,
                executor,
                self._progress(),
                methods=methods,
                learning_rates=learning_rates,
            )

    def report(self, out: StrPath, *, release: int | str = "champion", mistakes: int = 0) -> Report:
        """Write one HTML page. `mistakes` copies that many test rows of each domain into it."""
        from cfr_ray.report.page import write_report

        with self._judging(None, RequestedSettings.of()):
            return write_report(
                self._existing(), self._release(release), Location.of(out), mistakes
            )

    def status(self, *, release: int | str = "champion") -> Status:
        """What the agent knows, and which of the release's files are missing or damaged."""
        from cfr_ray.registry.damage import find_damage

        chosen = self._release(release)
        problems = find_damage(chosen, everything=not self._home.is_export)
        return self._status(chosen).model_copy(update={"problems": problems})

    def releases(self) -> Releases:
        """Every release, oldest first."""
        from cfr_ray.registry.history import summaries

        return Releases(releases=summaries(self._existing()))

    def promote(self, release: int | str) -> Status:
        """Make a release the champion."""
        from cfr_ray.registry.history import promote

        with self._existing().lock():
            return self._status(promote(self._registry, release))

    def rollback(self) -> Status:
        """Discard a waiting challenger or, if there is none, go back to the previous champion."""
        from cfr_ray.registry.history import rollback

        with self._existing().lock():
            return self._status(rollback(self._registry))

    def relabel(
        self,
        name: str,
        *changes: str | Mapping[str, str | None],
        overrides: Mapping[str, Any] | None = None,
        teacher: str | None = None,
    ) -> Released:
        """Release a domain with labels renamed, joined or removed. No old data is needed.

        A change is `"OLD=NEW"` or `{"OLD": "NEW"}`. An empty new label, or None, removes the old.
        """
        from cfr_ray.workflows.edit.relabel import relabel

        requested = RequestedSettings.of(None, overrides).for_command("relabel")
        with self._judging(teacher, requested) as progress, self._executors.for_call() as executor:
            done = relabel(self._existing(), name, changes, requested, executor, progress)
        return self._released(*done)

    def forget(
        self,
        name: str,
        *,
        purge: bool = False,
        rows: Data | None = None,
        overrides: Mapping[str, Any] | None = None,
        teacher: str | None = None,
    ) -> Forgotten | Purge:
        """Release the agent without a domain or, given `rows`, without those rows of a head.

        `purge` also ends every release that holds it or them. `overrides` say how to read `rows`.
        Where a first `learn` failed there is no release, and only the `Purge` is returned.
        """
        requested = RequestedSettings.of(None, overrides)
        if rows is not None:
            return self._forget_rows(
                name, rows, requested.for_command("forget"), teacher, purge=purge
            )
        if not all(key.startswith("teacher.") for key in requested.overrides):
            raise InputError("`forget` takes --set only with --rows, or for the teacher.")
        requested.for_command("forget")
        from cfr_ray.registry.review import Verdict
        from cfr_ray.workflows.purge.steps import delete_domain
        from cfr_ray.workflows.revise import forget

        registry = self._registry
        with self._judging(teacher, requested) as progress, self._executors.for_call() as executor:
            if not purge:
                outcome = forget(self._existing(), name, executor, progress)
                return Forgotten(**dict(self._released(*outcome)))
            report = delete_domain(registry, check_name(name, "domain"), executor, progress)
        if (head := registry.head()) is None:
            return report
        served = registry.aliases().get("champion") == head.number
        verdict = Verdict(served, f"{name} is purged")
        return Forgotten(
            **dict(self._released(head, verdict, warnings=progress.warnings)), purge=report
        )

    def reroute(
        self, overrides: Mapping[str, Any] | None = None, *, teacher: str | None = None
    ) -> Released:
        """Release the same experts under other `router.*` settings. No backbone is loaded."""
        from cfr_ray.workflows.revise import reroute

        requested = RequestedSettings.of(None, overrides).for_command("reroute")
        with self._judging(teacher, requested) as progress, self._executors.for_call() as executor:
            release, verdict = reroute(self._existing(), requested, executor, progress)
        return self._released(release, verdict, lasting=_lasting(requested, release))

    def merge(
        self,
        *names: str,
        into: str,
        data: Data | None = None,
        overrides: Mapping[str, Any] | None = None,
        skip_bad_rows: bool = False,
        teacher: str | None = None,
    ) -> Merged:
        """Release one expert in place of these domains'. Requests may still name them.

        `data` is `[NAME=]DATA`, `{"name": rows}` or a list of those, and needs no answers. The
        merged expert then learns what the old ones say on its rows.
        """
        from cfr_ray.workflows.merge.steps import MergeRequest, merge

        requested = RequestedSettings.of(None, overrides).for_command("merge")
        registry = self._existing()
        with (
            Inputs() as inputs,
            self._judging(teacher, requested) as progress,
            self._executors.for_call() as executor,
        ):
            located = {} if data is None else inputs.unnamed_or_domains(data)
            request = MergeRequest(names, into, located, requested, skip_bad_rows)
            release, verdict, merged, warnings = merge(registry, request, executor, progress)
        lasting = _lasting(requested, release)
        released = self._released(release, verdict, warnings=warnings, lasting=lasting)
        return Merged(**dict(released), merged=merged)

    def suggest_merges(self) -> MergeSuggestions:
        """The closest pairs of domains, from their moments."""
        from cfr_ray.workflows.merge.steps import suggest

        return suggest(self._existing().release("challenger"))

    def upgrade(
        self,
        *data: Data,
        to: str,
        config: Config = None,
        overrides: Mapping[str, Any] | None = None,
        release: int | str = "champion",
        without: str | Sequence[str] = (),
        skip_bad_rows: bool = False,
        teacher: str | None = None,
    ) -> Upgraded:
        """Learn every domain again into the agent `to`, as for a new backbone. This one is kept.

        `NAME=DATA` or `{"name": rows}` stands for a domain's stored data. If that is gone, the
        domain's head is carried over, and a domain with none is left out and named in the result.
        """
        requested = RequestedSettings.of(config, overrides).for_command("upgrade")
        from cfr_ray.registry.store import Registry
        from cfr_ray.workflows.upgrade.plan import UpgradeRequest
        from cfr_ray.workflows.upgrade.steps import upgrade

        source, target = self._existing(), Registry(self._home, check_name(to, "agent"))
        with Inputs() as inputs, self._judging(teacher, requested, to) as progress:
            given = [pair for each in data for pair in inputs.domains([each]).items()]
            request = UpgradeRequest(release, requested, given, _listed(without), skip_bad_rows)
            with self._executors.for_call() as executor:
                upgraded = upgrade(source, target, request, executor, progress)
        newest = target.release(upgraded.release)
        requested.refuse_unkept(newest.manifest.defaults)
        return upgraded.model_copy(update={"lasting": _lasting(requested, newest)})

    def export(
        self, folder: StrPath, *, release: int | str = "champion", target: str | None = None
    ) -> Exported:
        """Write a release as plain folders. As a `home`, they can ask, predict and serve.

        `target="vllm"` refuses experts that vLLM cannot run, and gives the commands to start it.
        """
        from cfr_ray.registry.export import write_export

        if target not in (None, "vllm"):
            raise InputError(f"An export can be for vllm only, not {target!r:.80}.")
        chosen, path, vllm = self._release(release), Path(folder).expanduser().resolve(), None
        if target:
            from cfr_ray.workflows.vllm_export import export_for_vllm

            vllm = export_for_vllm(chosen, self.name, path)
        else:
            write_export(chosen, self.name, path)
        return Exported(**dict(self._status(chosen)), folder=str(path), vllm=vllm)

    def gc(self, keep: int) -> Collected:
        """Delete what neither the newest `keep` releases nor one with an alias needs."""
        from cfr_ray.registry.history import collect
        from cfr_ray.runtime.locks import changing

        if keep < 0:
            raise InputError("keep must not be negative.")
        with changing(self._registry if self._registry.exists() else self._existing()):
            return collect(self._registry, keep)

    def ui(self, port: int = 5000) -> AbstractContextManager[str]:
        """Run MLflow's pages within a `with` block, which receives their URL."""
        from cfr_ray.workflows.ui import mlflow_ui

        return mlflow_ui(self._existing(), port)

    def check(
        self,
        *data: Data,
        config: Config = None,
        overrides: Mapping[str, Any] | None = None,
        samples: bool = False,
        skip_bad_rows: bool = False,
    ) -> Check:
        """Read and check each DATA as `learn` does, but for the limits that need the model."""
        from cfr_ray.workflows.check import check

        requested = RequestedSettings.of(config, overrides).for_command("check")
        if head := self._newest():
            settings = requested.resolve(head.manifest.defaults)[0]
        else:
            settings = requested.resolve(requested.for_new_agent(lambda: False), new=True)[0]
        progress = self._progress()
        return check(
            data, requested, settings, progress, samples=samples, skip_bad_rows=skip_bad_rows
        )

    def _evaluate(
        self,
        data: Sequence[Data],
        chosen: Release,
        orders: int | str | None,
        requested: RequestedSettings,
        rows: StrPath | None,
        progress: Progress,
    ) -> Evaluation:
        from cfr_ray.report.row_file import RowFile

        row_file = None if rows is None else RowFile(Location.of(rows))
        if data:
            if orders is not None:
                raise InputError("--orders uses the stored test rows, so give no DATA with it.")
            from cfr_ray.workflows.evaluate.new_files import evaluate_files

            with Inputs() as inputs, self._executors.for_call() as executor:
                located = inputs.domains(data)
                return evaluate_files(
                    self._home, chosen, located, requested, executor, progress, row_file
                )
        from cfr_ray.workflows.evaluate.stored import evaluate_stored

        evaluation = evaluate_stored(self._reader, chosen, requested, row_file, progress)
        if orders is None:
            return evaluation
        from cfr_ray.workflows.evaluate.orders import evaluate_orders

        with self._executors.for_call() as executor:
            found = evaluate_orders(
                self._home, self.name, chosen, orders, requested, executor, progress
            )
        return evaluation.model_copy(update={"orders": found})

    def _forget_rows(
        self,
        name: str,
        rows: Data,
        requested: RequestedSettings,
        teacher: str | None,
        *,
        purge: bool,
    ) -> Forgotten:
        from cfr_ray.workflows.edit.forget_rows import forget_rows

        registry = self._existing()
        with (
            Inputs() as inputs,
            self._judging(teacher, requested) as progress,
            self._executors.for_call() as executor,
        ):
            files = inputs.one(rows)[1]
            done = forget_rows(registry, name, files, requested, executor, progress, purge=purge)
        released = self._released(done.release, done.verdict, warnings=progress.warnings)
        return Forgotten(**dict(released), purge=done.purge, forgotten_rows=done.count)

    def _newest(self) -> Release | None:
        """The newest release, if there is one. No home is created."""
        if self._home.is_export:
            return self._release("champion")
        stored = self._home.server or self._home.database.exists()
        return self._registry.head() if stored else None

    def _access(self, requested: RequestedSettings, agent: str | None = None) -> TeacherAccess:
        from cfr_ray.workflows.teacher_access import TeacherAccess

        return TeacherAccess(self._home, agent or self.name, self._newest(), requested)

    @contextmanager
    def _judging(
        self, teacher: str | None, requested: RequestedSettings, agent: str | None = None
    ) -> Iterator[Progress]:
        """Yield the call's progress, and let the scorer `judge` ask the teacher meanwhile."""
        from cfr_ray.evaluation.verdicts import judged_by

        progress = self._progress()
        with judged_by(self._access(requested, agent).judge(teacher, progress)):
            yield progress

    def _progress(self) -> Progress:
        return Progress(shown=self._shows_progress)

    @cached_property
    def _executors(self) -> Executors:
        from cfr_ray.runtime.executors import Executors

        return Executors()

    @cached_property
    def _registry(self) -> Registry:
        from cfr_ray.registry.store import Registry

        return Registry(self._home, self.name)

    @cached_property
    def _reader(self) -> ReleaseReader:
        from cfr_ray.registry.releases import open_reader

        return open_reader(self._home, self.name)

    def _existing(self) -> Registry:
        """Refuse an agent that is not there, before a lock creates its home."""
        self._registry.number("challenger")
        return self._registry

    def _release(self, reference: int | str) -> Release:
        return self._reader.release(reference)

    def _status(self, release: Release) -> Status:
        from cfr_ray.registry.summaries import status_of

        return status_of(self.name, release, self._reader.aliases())

    def _released(self, release: Release, verdict: Verdict, **more: Any) -> Released:
        from cfr_ray.registry.summaries import evaluation_of

        return Released(
            **dict(self._status(release)),
            promoted=verdict.promoted,
            failed_review=verdict.failed,
            reason=verdict.reason,
            evaluation=evaluation_of(release),
            **more,
        )


def _lasting(requested: RequestedSettings, release: Release) -> dict[str, Any]:
    from cfr_ray.registry.summaries import shown_values

    return shown_values(release.manifest.defaults, requested.lasting)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
