"""How long a `--set` holds, and which commands and methods use each setting."""

import re
from typing import NamedTuple

PER_DOMAIN = re.compile(
    r"^domains\.[A-Za-z][\w-]*\."
    r"(?=train\.|data\.|expert\.(kind|closed)$|router\.(reject_rate|min_confidence|by_name)$)",
    re.ASCII,
)


class Use(NamedTuple):
    lasts: bool
    """Whether a command that makes a release keeps it as the agent's default."""
    commands: tuple[str, ...]


_LEARN = ("learn", "upgrade", "compare")
_BATCH = ("predict", "evaluate DATA")
_REVIEW = ("learn", "upgrade", "merge", "reroute", "relabel", "forget")
_TAKEOVER = ("learn", "upgrade", "reroute", "serve")
_USES = {  # The first row that a key starts with is the one that counts.
    "method": Use(True, (*_LEARN, "check")),
    "backbone.": Use(True, _LEARN),
    "expert.": Use(True, _LEARN),
    "lear.": Use(True, (*_LEARN, "merge")),
    "router.min_confidence": Use(True, ("learn", "upgrade", "reroute", *_BATCH, "serve")),
    "router.by_name": Use(True, ("learn", "upgrade", "reroute")),
    "router.": Use(True, (*_LEARN, "reroute")),
    "train.": Use(False, (*_LEARN, "merge")),
    "data.scorer": Use(False, (*_LEARN, *_BATCH, "merge", "check", "evaluate", "forget")),
    "data.tolerance": Use(False, (*_LEARN, *_BATCH, "merge", "check", "evaluate")),
    "data.description": Use(False, (*_LEARN, "merge", "check")),
    "data.holdout": Use(False, (*_LEARN, "merge", "check", "evaluate DATA")),
    "data.none": Use(False, ("learn", "upgrade", *_BATCH, "merge", "check", "forget")),
    "data.": Use(False, (*_LEARN, *_BATCH, "merge", "check", "forget", "label")),
    "review.margin": Use(False, _REVIEW),
    "review.": Use(True, ("learn", "upgrade", "merge", "reroute")),
    "generate.": Use(True, (*_LEARN, *_BATCH, "serve")),
    "encode.workers": Use(True, (*_LEARN, *_BATCH)),
    "encode.": Use(True, (*_LEARN, *_BATCH, "serve")),
    "cache.max_gb": Use(True, (*_LEARN, *_BATCH)),
    "cache.": Use(True, (*_LEARN, *_BATCH, "serve")),
    "cluster.": Use(True, (*_LEARN, *_BATCH, "serve")),
    "serve.": Use(True, ("learn", "upgrade", "serve")),
    "teacher.agreement": Use(True, _TAKEOVER),
    "teacher.audit": Use(True, _TAKEOVER),
    "teacher.max_tasks": Use(True, _TAKEOVER),
    "teacher.": Use(True, (*_REVIEW, "evaluate", "evaluate DATA", "label", "serve")),
}
UNUSED_BY_METHOD = {
    "cf-router": ("lear.",),
    "lear": (
        "expert.",
        "backbone.tiling",
        "train.projector_learning_rate",
        "data.none",
        "router.min_confidence",
    ),
}
WITHOUT_HEADS = {
    "expert.kind": "lora",
    "expert.closed": False,
    "train.min_steps": 0,
    "train.validation": 0.0,
    "train.start": "fresh",
    "router.text_embedder": None,
    "router.text_embedder_revision": None,
    "router.image_embedder": None,
    "router.image_embedder_revision": None,
    "router.image_embedder_size": 224,
}
"""What a method without heads has in place of the defaults."""


def plain_key(key: str) -> str:
    """Return `train.epochs` for `domains.NAME.train.epochs`, and any other key as it is."""
    return PER_DOMAIN.sub("", key)


def lasts(key: str) -> bool:
    """Whether a `--set` of this key becomes the agent's default. One for a named domain does."""
    return key.startswith("domains.") or _use_of(key).lasts


def commands_using(key: str) -> tuple[str, ...]:
    commands = _use_of(plain_key(key)).commands
    after_routing = (".data.scorer", ".data.tolerance", ".router.min_confidence")
    if key.startswith("domains.") and not key.endswith(after_routing):
        # The rows of `predict` belong to no domain until they are read and routed.
        return tuple(command for command in commands if command not in ("predict", "label"))
    return commands


def _use_of(key: str) -> Use:
    return next(use for start, use in _USES.items() if key.startswith(start))
