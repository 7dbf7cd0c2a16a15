"""The names that people give to splits, in files, folders and columns."""

import re
from dataclasses import dataclass
from functools import lru_cache

TRAIN, TEST, VALIDATION = "train", "test", "validation"
HELD_OUT = (TEST, VALIDATION)
SHARD = r"([-_.]\d[\w-]*)?"
# Of several held-out splits, the first here is the test set.
_KINDS = {
    **dict.fromkeys(["train", "training", "trainval"], TRAIN),
    **dict.fromkeys(["test", "testing", "testdev", "testmini"], TEST),
    **dict.fromkeys(["val", "validation", "valid", "validate", "dev", "minival"], VALIDATION),
    **dict.fromkeys(["eval", "evaluation", "holdout", "heldout"], VALIDATION),
}
_FILLERS = ("set", "data", "dataset", "split")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@dataclass(frozen=True)
class SplitName:
    word: str
    rest: tuple[str, ...]
    """Its other words, which `vqa_train` shares with `vqa_test`."""
    exact: bool
    """Whether it is the word alone, or with a shard's number."""

    @property
    def kind(self) -> str:
        return _KINDS[self.word]

    @property
    def rank(self) -> int:
        return list(_KINDS).index(self.word)


@lru_cache(1024)
def split_name(name: str) -> SplitName | None:
    """None unless exactly one of the name's words is a split."""
    if (head := re.fullmatch(f"([a-z]+){SHARD}", name.lower())) and head[1] in _KINDS:
        return SplitName(head[1], (), True)
    words = [re.sub("(?<=.)(set|data)$", "", word.lower()) for word in _WORD.findall(name)]
    found = [word for word in words if word in _KINDS]
    if len({_KINDS[word] for word in found}) != 1:
        return None
    return SplitName(found[0], tuple(w for w in words if w not in (*found, *_FILLERS)), False)


def kind_of(value: object) -> str | None:
    """The split that a short text names, if it names nothing else."""
    name = split_name(value.strip()) if isinstance(value, str) and len(value) < 24 else None
    return name.kind if name and not name.rest else None
