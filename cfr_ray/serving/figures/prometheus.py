"""The tasks' counts as Prometheus metrics."""

from collections.abc import Mapping
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from cfr_ray.serving.figures.counts import LATEST, Outcome, TaskCounts


def task_metrics(tasks: Mapping[str, TaskCounts]) -> list[Metric]:
    requests, audits, spent, saved = (
        CounterMetricFamily(name, meaning, labels=["task", label])
        for name, label, meaning in (
            ("cfr_task_requests", "outcome", "A task's requests, by who answered."),
            ("cfr_task_audits", "verdict", "Sure answers that were compared with the teacher's."),
            ("cfr_task_teacher_tokens", "kind", "Tokens that the teacher reported."),
            (
                "cfr_task_saved_tokens",
                "kind",
                "An estimate: for each answer given here, the mean of the teacher's "
                f"last {LATEST} token counts on this task.",
            ),
        )
    )
    share, agreement = (
        GaugeMetricFamily(name, meaning, labels=["task"])
        for name, meaning in (
            ("cfr_task_share_here", f"The share of the last {LATEST} requests answered here."),
            ("cfr_task_agreement", f"Estimated from the last {LATEST} audits."),
        )
    )
    for name, task in tasks.items():
        total = task.total
        for outcome in get_args(Outcome):
            requests.add_metric([name, outcome], getattr(total, outcome))
        audits.add_metric([name, "agreed"], total.agreed)
        audits.add_metric([name, "disagreed"], total.disagreed)
        spent.add_metric([name, "prompt"], total.spent_prompt_tokens)
        spent.add_metric([name, "completion"], total.spent_completion_tokens)
        saved.add_metric([name, "prompt"], total.saved_prompt_tokens)
        saved.add_metric([name, "completion"], total.saved_completion_tokens)
        if task.share_here is not None:
            share.add_metric([name], task.share_here)
        if task.agreement is not None:
            agreement.add_metric([name], task.agreement)
    return [requests, audits, spent, saved, share, agreement]
