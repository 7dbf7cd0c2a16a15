"""The parts of a conversation that the router reads. The last user turn decides, if it can."""

import re
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from cfr_ray.data.images import Picture
from cfr_ray.data.sample import Sample
from cfr_ray.routing.moments import Features, present
from cfr_ray.routing.questions import is_courtesy, topic_of

_GOES_ON = re.compile(
    r"\W*((ok|okay|thanks|so|and|but)\W+)*((what|how) about|what if|same|instead)\b"
)
_JOINS = re.compile(r"\W*((ok|okay|thanks)\W+)*(and|but|or|also|then|und|aber|et|mais|y|e|pero)\b")
_PREPOSITION = re.compile(r"\W*(in|on|at|for|from|to|with)\b")
_REFERS = re.compile(
    r"\b(it|its|that|this|these|those|they|them|there|one|again|instead|else|more|too"
    r"|image|picture|photo)\b"
)
_IMAGE = re.compile(r"\b(image|picture|photo)")
_A_FEW_WORDS, _A_CLAUSE, _A_SENTENCE = 3, 5, 8
# A system prompt of only these words is what clients send to every model.
_STOCK = re.compile(
    r"(\W*\b(you|re|are|an?|and|very|ai|chat|assistant|chatbot"
    r"|helpful|honest|harmless|respectful|friendly)\b)*+\W*"
)


LAST_TURN = "turn"
"""The column beside a row's views in which test records and logs keep its `LastTurn`."""
Flag = TypeVar("Flag")


class LastTurn(NamedTuple, Generic[Flag]):
    """How the last user turn depends on earlier ones: for one row, or as arrays over rows."""

    is_fragment: Flag
    image_is_earlier: Flag
    """Whether the latest images came with an earlier turn."""
    image_goes_with_earlier: Flag
    """Whether they belong to the turn that the last one follows up on."""

    def as_columns(self) -> Features:
        return {LAST_TURN: np.array(self, np.float32)} if any(self) else {}


@dataclass(frozen=True)
class Conversation:
    texts: dict[str, str]
    """By view: `text` is the last user turn, `system` the system prompt, and `earlier` the turn
    that the last one may follow up on. Beside an image, `topic` is what the question is about."""
    images: tuple[Picture, ...]
    """Of the latest turn that has any."""
    last_turn: LastTurn[bool]


def read_conversation(sample: Sample) -> Conversation:
    asked = [turn for turn in sample.turns if turn.role == "user"]
    *before, last = [turn.text for turn in asked if turn.text] or [""]
    texts, fragment = {"text": last}, bool(before) and _is_fragment(last)
    since = asked[-1:]
    if before and (fragment or _may_refer(last)) and not is_courtesy(last):
        texts["earlier"] = next((t for t in reversed(before) if not _leans(t)), before[0])
        at = max(n for n, turn in enumerate(asked[:-1]) if turn.text == texts["earlier"])
        since = asked if _IMAGE.search(last[:400].lower()) else asked[at:]
    system = "\n".join(turn.text for turn in sample.turns if turn.role == "system")
    if not _STOCK.fullmatch(system.lower()):
        texts["system"] = system
    counts = [count for turn in asked if (count := turn.parts.count(None))]
    images = sample.images[-counts[-1] :] if counts else ()
    if images and (topic := topic_of(last)):
        texts["topic"] = topic
    is_earlier = bool(images) and None not in asked[-1].parts
    goes_with = is_earlier and any(None in turn.parts for turn in since)
    return Conversation(texts, images, LastTurn(fragment, is_earlier, goes_with))


def _words(text: str) -> float:
    """Scripts without spaces have about two characters to a word."""
    start = text[:400]
    return len(start.split()) + sum(ord(character) >= 0x2E80 for character in start) / 2


def _is_fragment(text: str) -> bool:
    """Such as "and in euros?", or "why?"."""
    start, words = text[:400].lower(), _words(text)
    return bool(
        (words <= 2 and start.endswith(("?", "\uff1f")))
        or (words <= _A_FEW_WORDS and _PREPOSITION.match(start))
        or (words <= _A_CLAUSE and _JOINS.match(start))
        or (words <= _A_SENTENCE and _GOES_ON.match(start))
    )


def _may_refer(text: str) -> bool:
    start, words = text[:400].lower(), _words(text)
    refers = _REFERS.search(start) or _JOINS.match(start)
    return bool(words <= _A_FEW_WORDS or (words <= _A_SENTENCE and refers))


def _leans(text: str) -> bool:
    return (
        _is_fragment(text)
        or _words(text) <= 2
        or (_words(text) <= _A_CLAUSE and bool(_REFERS.search(text.lower())))
    )


def last_turns(features: Features) -> LastTurn[np.ndarray]:
    stored = features.get(LAST_TURN, np.zeros((len(features["text"]), len(LastTurn._fields))))
    return LastTurn(*(stored == 1).T)


def last_turn_alone(features: Features) -> Features:
    earlier = last_turns(features).image_is_earlier[:, None]
    if "image" not in features or not earlier.any():
        return features
    return features | {"image": np.where(earlier, np.nan, features["image"])}


def with_earlier_turn(features: Features, rows: np.ndarray) -> Features:
    """These rows get the text of the turn that they lean on, if they have one."""
    if "earlier" not in features:
        return features
    rows = (rows & present(features["earlier"]))[:, None]
    return features | {"text": np.where(rows, features["earlier"], features["text"])}
