"""Whether the question beside an image asks what a domain was taught.

A domain with images often has one question, so its rows do not show how it may be reworded. The
sentence's embedding cannot tell either: "What number is this?" is no nearer to "Spell out the
digit" than "Is this digit even?" is. But a rewording has only words that are near the taught
question, and another question brings a word of its own.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np

GENERAL_REQUESTS = ("What is this?", "What is in this image?", "Classify this image.")
"""A multilingual embedder recognises these in the languages that the word lists do not cover."""
SAME_REQUEST = 0.9
"""The cosine from which a question counts as one of them."""

_WORD = re.compile(r"\w+")
_POINTING = {*_WORD.findall("this that these those it here image picture photo scan see")}
_ASKING = {
    *_WORD.findall(
        """name identify classify categorise categorize label recognise recognize determine detect
        describe read transcribe tell say says answer give show shows shown mean means"""
    )
}
_COURTESY = {*_WORD.findall("please thanks thank thx hi hello hey bye goodbye cheers")}
_FUNCTION = {
    *_WORD.findall(
        """a an the is are was be am s do does did have has can could would should will what whats
        which of to in on for at from with as by or and about me my i you we its there out one kind
        type sort category class go goes put send belong belongs know want need like looking
        question using single word phrase"""
    )
}
_WHERE_IT_GOES = re.compile(r"\bwhere\b(?=.*\b(go|goes|put|send|belong|belongs)\b)")
"""This "where" asks for a class, and not for a place."""
_YES_OR_NO = re.compile(r"\W*(is|are|was|were|does|do|did|has|have|can|will|should)\b(?!\s+you\b)")
_LONGEST_TEXT, _MOST_WORDS = 2000, 12
_RELATED_WORD = 0.19
_COST_OF_DISTRACTING = 2


def is_courtesy(text: str) -> bool:
    """Whether the text only thanks or greets."""
    words = set(_words(text))
    return bool(words & _COURTESY) and words <= _COURTESY | {"you", "ok", "okay", "very", "much"}


def topic_of(text: str) -> str | None:
    """The words that say what a question is about. None for a request such as "What is this?"."""
    if content := _content_words(text):
        return " ".join(content)
    is_request = not text.strip() or not (_POINTING | _ASKING).isdisjoint(_words(text))
    return None if is_request else text


def is_rewording(text: str, similarity: Callable[[Sequence[str]], np.ndarray]) -> bool:
    """Whether every word of a question belongs to the taught ones.

    `similarity` gives the cosine of each of some texts to the nearest taught question. A word
    belongs if it is near by itself, and the question would not be much nearer without it.
    """
    words = list(dict.fromkeys(_content_words(text)))
    if len(text) > _LONGEST_TEXT or len(words) > _MOST_WORDS or _YES_OR_NO.match(text.lower()):
        return False
    without = [re.sub(rf"\b{re.escape(word)}\b", "", text, flags=re.IGNORECASE) for word in words]
    cosines = similarity([text, *words, *without])
    alone, left_out = np.split(cosines[1:], 2)
    distraction = (left_out - cosines[0]).clip(0)
    return bool((alone - _COST_OF_DISTRACTING * distraction >= _RELATED_WORD).all())


def _words(text: str) -> list[str]:
    return _WORD.findall(text[:_LONGEST_TEXT].lower())


def _content_words(text: str) -> list[str]:
    plain = _POINTING | _ASKING | _COURTESY | _FUNCTION
    words = _words(_WHERE_IT_GOES.sub("", text[:_LONGEST_TEXT].lower()))
    return [word for word in words if word not in plain]
