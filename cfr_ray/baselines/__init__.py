"""The methods that `compare` measures. Each is one file, and one line in this table."""

from collections.abc import Callable

from cfr_ray.baselines import closed_form, cosine, in_turn, joint, oracle, plain, prompted
from cfr_ray.baselines.base import Baseline, Experiment

BASELINES: dict[str, Callable[[Experiment], Baseline]] = {
    "cfr-ray": closed_form.with_own_router,
    "ridge": closed_form.as_in_the_paper,
    "oracle": oracle.build,
    "cosine": cosine.build,
    "prompted": prompted.build,
    "sequential": in_turn.without_replay,
    "replay": in_turn.with_replay,
    "joint": joint.build,
    "base": plain.build,
}
