"""The first stage of a request: its features, its route and, from a head, its answer."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.inference.request import Request
from cfr_ray.inference.runner import Encoder
from cfr_ray.routing.conversation import read_conversation
from cfr_ray.routing.moments import stack
from cfr_ray.routing.questions import is_rewording
from cfr_ray.routing.router import Route

if TYPE_CHECKING:
    from cfr_ray.models.embedders import Embedders


class Routing:
    def __init__(self, embedders: "Embedders | None", encoder: Callable[[], Encoder]) -> None:
        self._embedders, self._encoder = embedders, encoder

    def needs_backbone(self, request: Request) -> bool:
        """If not, any thread may route it."""
        if not isinstance(request.row, Sample):
            return False
        suffice = self._embedders and self._embedders.suffice(request.row)
        return request.expert_set.router.reads_prompt or not suffice

    def route(self, requests: Sequence[Request]) -> None:
        """Route these, and answer those that need no backbone."""
        unrouted = [request for request in requests if request.route is None]
        samples = {r: r.row for r in unrouted if isinstance(r.row, Sample)}
        self._add_features(unrouted, samples)
        batches: dict[object, list[Request]] = {}
        for request in unrouted:
            key = id(request.expert_set), request.expert, request.force
            batches.setdefault(key, []).append(request)
        for batch in batches.values():
            began, first = time.perf_counter(), batch[0]
            features = stack([request.features for request in batch])
            routes = first.expert_set.route(features, first.expert, force=first.force)
            for request, route in zip(batch, routes, strict=True):
                if sample := samples.get(request):
                    route = self._with_wording_checked(request, sample, route)
                    request.warnings += _unread_images(request, sample, route)
                request.routing_seconds += time.perf_counter() - began
                request.take(route)

    def _with_wording_checked(self, request: Request, sample: Sample, route: Route) -> Route:
        """A question that only rewords a taught one is no other question."""
        embedders, name = self._embedders, route.expert
        if not (route.other_question and name and embedders and embedders.settings.text_embedder):
            return route

        def similarity(texts: Sequence[str]) -> np.ndarray:
            return request.expert_set.router.similarity(name, embedders.texts(texts))

        question = read_conversation(sample).texts["text"]
        return replace(route, other_question=not is_rewording(question, similarity))

    def _add_features(self, requests: Sequence[Request], samples: dict[Request, Sample]) -> None:
        embedders, began = self._embedders, time.perf_counter()
        embedded = embedders.views([*samples.values()]) if embedders and samples else []
        seconds = time.perf_counter() - began
        if lacking := [request for request in samples if self.needs_backbone(request)]:
            rows = self._encoder().encode([samples[request] for request in lacking], past=True)
            for request, encoded in zip(lacking, rows, strict=True):
                request.row = encoded
        for request in requests:
            if isinstance(row := request.row, Encoded):
                request.features = dict(row.features)
                request.routing_seconds = row.pooling_seconds
        for request, views in zip(samples, embedded, strict=False):
            request.features |= views
            request.routing_seconds += seconds


def _unread_images(request: Request, sample: Sample, route: Route) -> list[str]:
    """Warnings for a head, which reads only the mean of the latest turn's images, if any."""
    name, experts = route.expert, request.expert_set
    if not (name and sample.images and experts.readout_of(name).head):
        return []
    if not experts.router.has_images(name):
        return [f"{name} was taught no images, so its head read none of yours."]
    latest, warnings = len(read_conversation(sample).images), []
    if latest > 1:
        warnings.append(f"The head of {name} averaged {latest} images. Ask about each by itself.")
    if latest < len(sample.images):
        warnings.append(f"The head of {name} did not read the images of earlier turns.")
    return warnings
