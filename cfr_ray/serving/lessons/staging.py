"""Writing a plan's rows to a job's folder, and submitting that job."""

from collections.abc import Sequence
from typing import Any

from cfr_ray.config.settings import TrainSettings
from cfr_ray.data.location import Location
from cfr_ray.extraction.leaves import object_in
from cfr_ray.feedback.inbox.cases import Case
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.scoring import scorer_of
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.jobs.records import Event, Job, JobRequest
from cfr_ray.serving.lessons.log_index import Answered, LogIndex, teachers_answer
from cfr_ray.serving.lessons.planning import Plan, Task

_MOST_WARNINGS, _OBJECTS = 10, 0.9


def submit(jobs: JobQueue, index: LogIndex, release: Release, task: Task, plan: Plan) -> Job:
    """Queue the plan's job. If none of its rows can be read, the job fails and says so."""
    from cfr_ray.feedback.inbox.files import InboxFiles  # scikit-learn is slow to import.

    def cases(answers: Sequence[Answered]) -> list[Case]:
        lines = index.requests(answers)
        return [Case.of(line, teachers_answer(line), by_model=True) for line in lines]

    with jobs.staging() as folder:
        files = InboxFiles(index.folder, Location.of(folder), jobs.store.agent, release)

        def write(stem: str, rows: Sequence[Case]) -> str | None:
            return f"{stem}.jsonl" if files.write(stem, rows)[0] else None

        answered, checks = cases(plan.answers), None
        if plan.lesson.corrects:
            write(
                "rows", [Case.of(said.request, said.feedback.answer) for said in plan.corrections]
            )
            files.note_in_the_log()
            source = f"{files.rows:,} corrections by people"
            checks = write("checks", answered)
        else:
            write("rows", answered)
            source = f"{files.rows:,} model-labelled rows, which the teacher answered"
        events = [Event(message=f"The server learns {task.name} by itself, from {source}.")]
        events += [Event(message=text, level="warn") for text in files.warnings[:_MOST_WARNINGS]]
        dropped = write("dropped", cases(plan.dropped))
        request = JobRequest(
            domain=task.name,
            data="rows.jsonl",
            test_data=checks,
            settings=_settings(task, plan, answered),
            extend=task.domain is not None and not plan.replaces,
            replace=plan.replaces,
            skip_bad_rows=True,
            metadata={"labelled_by": "people" if plan.lesson.corrects else "model"},
            lesson=plan.lesson.model_copy(update={"dropped": dropped}),
        )
        return jobs.submit(folder, request, events)


def _settings(task: Task, plan: Plan, answered: Sequence[Case]) -> dict[str, Any]:
    own: dict[str, Any] = {"expert.kind": plan.kind, "data.holdout": 0}
    if task.domain is None:
        own["router.by_name"] = True
    if not task.settings.domains.get(
        f"{task.name}.train.validation", task.settings.train.validation
    ):
        own["train.validation"] = TrainSettings().validation  # The review needs these rows.
    scorer = scorer_of(task.domain).name if task.domain else "exact"
    if scorer in ("exact", "judge") and plan.kind == "lora":
        # Prose is scored by its words, so that a job spends none of the teacher's budget.
        objects = sum(object_in(case.answer or "") is not None for case in answered)
        scorer = "fields" if answered and objects >= _OBJECTS * len(answered) else "f1"
    own["data.scorer"] = "exact" if scorer == "judge" else scorer
    return {f"domains.{task.name}.{key}": value for key, value in own.items()}
