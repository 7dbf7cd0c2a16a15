"""DISCO: Guo et al. 2025, Federated Continual Instruction Tuning.

Each domain trains a LoRA of its own, and keeps the mean feature of its questions as an identity
token. Subspace selective activation weights all LoRAs, in every layer, by softmax(s / 0.05), where
s is the cosine of the row's question to a token.

Departures: there is one client, so nothing is aggregated and every domain gets a subspace, as in
the authors' MCITlib. The features are the agent's `text` view, and not CLIP's. Each LoRA has its
own projector, and the nearest domain's is used.
"""

from cfr_ray.compare.baselines import buffer
from cfr_ray.compare.baselines.base import Baseline, Experiment, HeldOut, over_experts
from cfr_ray.compare.baselines.prototypes import Prototypes
from cfr_ray.routing.router import Route

_TEMPERATURE = 0.05


def build(experiment: Experiment, *, replay: bool = False) -> Baseline:
    own, tokens = (
        buffer.separate_experts(experiment, replay=replay),
        Prototypes(experiment, ["text"]),
    )

    def choose(stage: int, rows: HeldOut) -> list[Route]:
        return [Route(shares, {}, 0.0) for shares in tokens.shares(stage, rows, _TEMPERATURE)]

    size = tokens.size + (buffer.size(experiment) if replay else 0)
    return over_experts(own, "DISCO", choose, size)
