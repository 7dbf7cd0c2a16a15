"""Every baseline by name, for each kind of agent. A baseline's file is imported when it runs."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from operator import attrgetter
from typing import Any

from cfr_ray.compare.baselines.base import Baseline, Experiment
from cfr_ray.config.settings import Settings
from cfr_ray.errors import InputError

ALL = "all"
_DEFAULT = "cfr-ray ridge oracle cosine prompted sequential replay joint base"
_REPLAY = {"replay": True}
_WHOLE_LORA = {"method": "cf-router", "expert.scope": "all"}
_LEAR = {"method": "lear"}


@dataclass(frozen=True)
class Entry:
    function: str
    """`module:name` within this package, from an `Experiment` to a `Baseline`."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    needs: Mapping[str, Any] = field(default_factory=dict)
    """The settings that an agent must have for it."""
    rate_of: str | None = None
    """The method whose learning rate it takes, because it uses the same experts."""
    trains: bool = True

    def build(self, experiment: Experiment) -> Baseline:
        module, _, name = self.function.partition(":")
        function = getattr(import_module(f"{__package__}.{module}"), name)
        baseline: Baseline = function(experiment, **self.arguments)
        if self.arguments == _REPLAY:
            return replace(baseline, title=f"{baseline.title}, with replay")
        return baseline

    def lacking(self, settings: Settings) -> list[str]:
        pairs = self.needs.items()
        return [f"{key}={value}" for key, value in pairs if attrgetter(key)(settings) != value]


@dataclass(frozen=True)
class Suite:
    """The methods for one kind of agent."""

    agents: str
    entries: Mapping[str, Entry]
    grid: Callable[[Settings], Sequence[float]]
    """The learning rates to choose from, unless the call gives them."""
    rates: tuple[str, ...]
    """The settings that a rate of the grid scales, all by the same factor."""

    def fitting(self, settings: Settings) -> list[str]:
        return [name for name, entry in self.entries.items() if not entry.lacking(settings)]


def _and_replay(name: str, function: str, needs: Mapping[str, Any]) -> dict[str, Entry]:
    return {name: Entry(function, {}, needs), f"{name}+replay": Entry(function, _REPLAY, needs)}


def _around_its_own(settings: Settings) -> Sequence[float]:
    """An agent that holds out no validation rows keeps its own rate."""
    own = settings.train.learning_rate
    others = [float(f"{own * factor:.2g}") for factor in (1 / 3, 3)]
    return [own, *others] if settings.train.validation else [own]


def _its_own_and_the_papers(settings: Settings) -> Sequence[float]:
    """The baselines' papers train with Adam near the first of these, or SGD near the second."""
    return [settings.train.learning_rate, 0.003, 0.03]


GENERATING = Suite(
    "agents that generate text",
    {
        "cfr-ray": Entry("closed_form:as_released", rate_of="oracle"),
        "lora": Entry("closed_form:by_lora_alone", rate_of="oracle"),
        "ridge": Entry("closed_form:as_in_the_paper", rate_of="oracle"),
        "ridge-views": Entry("solvers:ridge_on_views", rate_of="oracle"),
        "gaussian-prompt": Entry("solvers:gaussian_on_prompt", rate_of="oracle"),
        "gaussian-views": Entry("solvers:gaussian_on_views", rate_of="oracle"),
        "oracle": Entry("oracle:build"),
        "cosine": Entry("cosine:build", rate_of="oracle"),
        "prompted": Entry("prompted:build", rate_of="oracle"),
        "mr-lora": Entry("lora.mr_lora:build"),
        "sequential": Entry("in_turn:build"),
        "replay": Entry("in_turn:build", _REPLAY),
        **_and_replay("o-lora", "lora.o_lora:build", _WHOLE_LORA),
        **_and_replay("moelora", "lora.moelora:build", _WHOLE_LORA),
        **_and_replay("cl-moe", "lora.cl_moe:build", _WHOLE_LORA),
        **_and_replay("hide", "lora.hide:build", {"method": "cf-router"}),
        **_and_replay("sefe", "lora.sefe:build", _WHOLE_LORA),
        **_and_replay("disco", "lora.disco:build", {"method": "cf-router"}),
        "joint": Entry("joint:build"),
        "base": Entry("plain:build", trains=False),
    },
    _around_its_own,
    ("train.learning_rate", "train.projector_learning_rate"),
)
CLASSIFYING = Suite(
    "LEAR agents",
    {
        "cfr-ray": Entry("vit.lear:build", needs=_LEAR),
        "no-losses": Entry("vit.lear:without_losses", needs=_LEAR),
        "oracle": Entry("vit.lear:with_the_domain_given", needs=_LEAR, rate_of="cfr-ray"),
        "sequential": Entry("vit.tuned:build", needs=_LEAR),
        "replay": Entry("vit.tuned:build", _REPLAY, _LEAR),
        "der++": Entry("vit.der:build", needs=_LEAR),
        "cls-er": Entry("vit.cls_er:build", needs=_LEAR),
        "ranpac": Entry("vit.ranpac:build", needs=_LEAR),
        "moe-adapters": Entry("vit.moe_adapters:build", needs=_LEAR),
        "l2p": Entry("vit.l2p:build", needs=_LEAR),
        "dualprompt": Entry("vit.dualprompt:build", needs=_LEAR),
        "coda-prompt": Entry("vit.coda_prompt:build", needs=_LEAR),
        "dap": Entry("vit.dap:build", needs=_LEAR),
        "joint": Entry("vit.tuned:jointly", needs=_LEAR),
    },
    _its_own_and_the_papers,
    ("train.learning_rate", "lear.backbone_learning_rate"),
)


def suite_for(settings: Settings) -> Suite:
    return CLASSIFYING if settings.spec.classifies else GENERATING


def chosen_methods(asked: str | Sequence[str] | None, settings: Settings) -> list[str]:
    """The names that `--methods` stands for, each once. Refuses one that cannot run."""
    fitting = suite_for(settings).fitting(settings)
    if not fitting:
        raise InputError(f"compare has no baselines for {settings.spec.title}.")
    if asked is None:
        return [name for name in _DEFAULT.split() if name in fitting]
    text = asked if isinstance(asked, str) else ",".join(asked)
    names = [name for part in text.split(",") if (name := part.strip().lower())]
    choices = f"Choose from: {', '.join([*fitting, ALL])}."
    if not names:
        raise InputError(f"--methods names no method. {choices}")
    for name in names:
        if name not in (*fitting, ALL):
            raise InputError(f"--methods: {_why_not(name, settings)} {choices}")
    return list(dict.fromkeys(each for n in names for each in (fitting if n == ALL else [n])))


def _why_not(name: str, settings: Settings) -> str:
    own = suite_for(settings)
    if entry := own.entries.get(name):
        return f"{name} needs {' and '.join(entry.lacking(settings))}."
    for suite in (GENERATING, CLASSIFYING):
        if name in suite.entries:
            return f"{name} is for {suite.agents}, and this agent's method is {settings.method}."
    close = difflib.get_close_matches(name, own.entries, 1)
    return f"no method is named {name!r:.80}." + (f" Did you mean {close[0]}?" if close else "")
