"""What a method is told of a domain, and of the release that it builds on."""

from dataclasses import replace

from cfr_ray.data.rows import Rows
from cfr_ray.method import Lesson, Method
from cfr_ray.pipeline.encoded_split import EncodedSplit, read_features
from cfr_ray.registry.manifest import Release


def plan_lesson(
    method: Method, name: str, rows: Rows, encoded: EncodedSplit, base: Release | None, extend: bool
) -> Lesson:
    lesson = Lesson(encoded.rows, rows.has_images)
    if method.classifies:
        lesson = replace(lesson, labels=tuple(sorted({sample.answers[0] for sample in rows})))
    if base is None or not (extend or method.sequential):
        return lesson
    knowledge = base.knowledge()
    if extend:
        lesson = replace(lesson, start=knowledge.experts[name])
    if not method.sequential:
        return lesson
    others = {other: expert for other, expert in knowledge.experts.items() if other != name}
    nearest = None
    if others:
        router = knowledge.router
        costs = router.costs(read_features(encoded.sample()[0]))
        mean_cost = dict(zip(router.names, costs.mean(0), strict=True))
        nearest = others[min(others, key=mean_cost.__getitem__)]
    return replace(lesson, shared=knowledge.shared, earlier=tuple(others.values()), nearest=nearest)
