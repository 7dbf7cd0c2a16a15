"""Which column or key of a row plays which role."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from cfr_ray.errors import DataError

_USUAL = {
    "question": ("question", "prompt", "text", "query", "instruction", "input"),
    "answer": ("answer", "answers", "response", "label", "labels", "output", "completion"),
    "image": ("image", "images", "img", "image_path", "image_file", "file_name", "filename"),
    "turns": ("conversations", "conversation", "messages"),
    "id": ("question_id", "id"),
    "system": ("system",),
    "history": ("history",),
}


def plain(name: object) -> str:
    """A name without what typing varies: letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", str(name)).casefold()


class Columns:
    def __init__(self, mapped: Mapping[str, str]) -> None:
        self._mapped = dict(mapped)
        self._role = {
            plain(name): role
            for role, names in _USUAL.items()
            for name in names
            if role not in mapped
        } | {plain(name): role for role, name in mapped.items()}
        self.assign = lru_cache(256)(self._assign)

    def count_roles(self, names: Iterable[object]) -> int:
        """How much a table's row looks like its header."""
        roles = {self._role.get(plain(name)) for name in names}
        return len(roles & {"question", "answer", "image", "turns"})

    def _assign(self, names: tuple[str, ...]) -> dict[str, str]:
        found: dict[str, list[str]] = {}
        for name in names:
            if role := self._role.get(plain(name)):
                found.setdefault(role, []).append(name)
        asked = {plain(name): name for name in found.get("question", ())}
        if len(found.get("question", ())) == 2 and set(asked) == {"instruction", "input"}:
            found["question"], found["context"] = [asked["instruction"]], [asked["input"]]
        if "id" in found:
            found["id"] = [max(found["id"], key=len)]
        if "turns" in found and "question" in found:
            found["question"] = [*found.pop("turns"), *found["question"]]
        for role, candidates in found.items():
            if len(candidates) > 1:
                raise DataError(
                    f"two candidates for the {role}: {' and '.join(map(repr, candidates))}. "
                    f"Choose one with --set data.columns.{role}=NAME, or rename the other"
                )
        return {role: candidates[0] for role, candidates in found.items()}

    def absent(self, names: Iterable[str]) -> str | None:
        """Say so if a column that `data.columns` names is not among these."""
        present = {plain(name) for name in names}
        for role, name in self._mapped.items():
            if plain(name) not in present:
                return f"data.columns.{role} names {name!r}, which no row has"
        return None
