"""Prometheus metrics: requests as the ingress sees them, and batches as the replicas do."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from cfr_ray.feedback.log.lines import Feedback
from cfr_ray.inference.expert_set import BASE
from cfr_ray.serving.figures.counts import TaskCounts
from cfr_ray.serving.figures.prometheus import task_metrics
from cfr_ray.serving.protocol import ReplicaState, Update

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, float("inf"))
_CONFIDENCES = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_REMEMBERED_VERDICTS = 10_000


@dataclass(frozen=True)
class _Collected:
    families: Sequence[Metric]

    def collect(self) -> Sequence[Metric]:
        return self.families


def render_tasks(tasks: Mapping[str, TaskCounts]) -> bytes:
    """Return the lines that a server with a teacher adds to `/metrics`."""
    return prometheus.generate_latest(_Collected(task_metrics(tasks)))


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        self._replicas: Sequence[ReplicaState] = ()
        self._requests = prometheus.Counter(
            "cfr_requests", "Answers given.", ["expert"], registry=registry
        )
        self.errors = prometheus.Counter(
            "cfr_errors", "Requests refused or failed.", ["status"], registry=registry
        )
        self.key_requests = prometheus.Counter(
            "cfr_key_requests", "Requests sent with a key.", ["key"], registry=registry
        )
        self.key_errors = prometheus.Counter(
            "cfr_key_errors", "Of a key's requests.", ["key", "status"], registry=registry
        )
        self._key_tokens = prometheus.Counter(
            "cfr_key_tokens", "Of a key's answers.", ["key", "kind"], registry=registry
        )
        self._first_token, self._routing = (
            prometheus.Histogram(name, meaning, buckets=_SECONDS, registry=registry)
            for name, meaning in (
                (
                    "cfr_time_to_first_token_seconds",
                    "From a request's arrival at a replica to its first token.",
                ),
                ("cfr_routing_seconds", "Time spent on routing a request."),
            )
        )
        self._answers, self._turned_away = (
            prometheus.Counter(name, meaning, ["release"], registry=registry)
            for name, meaning in (
                ("cfr_answers", "Answers given, by release."),
                ("cfr_turned_away", "Answers for which the router found no expert."),
            )
        )
        self._confidence = prometheus.Histogram(
            "cfr_confidence", "Of answers.", ["release"], buckets=_CONFIDENCES, registry=registry
        )
        self._feedback = prometheus.Counter(
            "cfr_feedback", "Verdicts on answers.", ["release", "verdict"], registry=registry
        )
        self._verdicts: dict[tuple[str, int, str], None] = {}
        self._dropped: int | None = None
        registry.register(self)

    def answered(self, update: Update, *, is_routed: bool, key: str | None = None) -> None:
        release, confidence = update.cfr["release"], update.cfr["confidence"]
        self._answers.labels(release).inc()
        self._turned_away.labels(release).inc(is_routed and update.cfr["expert"] is None)
        if confidence is not None:
            self._confidence.labels(release).observe(confidence)
        self._requests.labels(update.cfr["expert"] or BASE).inc()
        self._first_token.observe(update.first_token_seconds)
        self._routing.observe(update.routing_seconds)
        if key is not None:
            self._key_tokens.labels(key, "prompt").inc(update.prompt_tokens)
            self._key_tokens.labels(key, "completion").inc(update.completion_tokens)

    def judged(self, release: int, feedback: Feedback) -> None:
        """A verdict that is sent again counts once."""
        if (verdict := (feedback.id, feedback.index, feedback.verdict)) not in self._verdicts:
            self._feedback.labels(release, feedback.verdict).inc()
            self._verdicts[verdict] = None
            if len(self._verdicts) > _REMEMBERED_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]

    def render(self, replicas: Sequence[ReplicaState], dropped: int | None = None) -> bytes:
        """`dropped` is what the log has lost, if there is one."""
        self._replicas, self._dropped = replicas, dropped
        return prometheus.generate_latest(self._registry)

    def render_for(self, key: str) -> bytes:
        """Return only one key's own counts, since all the others tell of every domain."""
        counters = (self.key_requests, self.key_errors, self._key_tokens)
        families = [family for counter in counters for family in counter.collect()]
        for family in families:
            family.samples = [each for each in family.samples if each.labels["key"] == key]
        return prometheus.generate_latest(_Collected(families))

    def collect(self) -> Iterator[Metric]:
        replicas = self._replicas
        yield GaugeMetricFamily("cfr_replicas", "Replicas that answer.", len(replicas))
        waiting, running = (sum(r.waiting for r in replicas), sum(r.running for r in replicas))
        yield GaugeMetricFamily("cfr_queue_depth", "Requests that wait for a batch.", waiting)
        yield GaugeMetricFamily("cfr_running_requests", "Requests in a batch now.", running)
        release = GaugeMetricFamily("cfr_release", "The release served.", labels=["replica"])
        canary = GaugeMetricFamily("cfr_canary", "The challenger on trial.", labels=["replica"])
        batches = HistogramMetricFamily("cfr_batch_size", "Requests per step.", labels=["replica"])
        for replica in replicas:
            sizes = replica.batch_sizes.items()
            buckets = [
                (prometheus.utils.floatToGoString(top), sum(n for size, n in sizes if size <= top))
                for top in _BATCH_SIZES
            ]
            if replica.release:
                release.add_metric([replica.name], replica.release)
            if replica.canary:
                canary.add_metric([replica.name], replica.canary)
            batches.add_metric([replica.name], buckets, sum(size * n for size, n in sizes))
        yield from (release, canary, batches)
        if self._dropped is not None:
            yield CounterMetricFamily("cfr_log_dropped", "What the log has lost.", self._dropped)
