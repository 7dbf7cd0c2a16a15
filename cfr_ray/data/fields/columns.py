"""Which columns or keys may play which role, by their names alone."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from string import Formatter
from typing import Any

from cfr_ray.config.settings import DataSettings

_USUAL = {
    "question": "question prompt text query instruction input",
    "answer": "answer answers response label labels output completion",
    "image": "image images img image_path image_file file_name filename",
    "context": "context contexts passage passages paragraph hint",
    "options": "options choices",
    "system": "system",
    "turns": "conversations conversation messages",
    "history": "history",
    "split": "split",
    "weight": "weight kto_tag",
    "id": "question_id id",
}
# The first of these counts only where a row has none of the usual names.
_OTHERWISE = {
    "question": "problem user human user_input",
    "answer": "chosen multiple_choice_answer answer_key correct_answer final_answer ground_truth "
    "gt_answer target assistant solution",
    "options": "answer_choices answer_options endings candidates",
    "system": "system_prompt system_message system_instruction sys_prompt",
    "split": "data_split is_test is_train",
}
# These often stand beside a question or an answer, so they count only where nothing else does.
_LAST_RESORT = {"question": ("sentence", "utterance"), "answer": ("intent", "intents")}


@lru_cache(4096)
def plain(name: object) -> str:
    """A name without what typing varies: letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", str(name)).casefold()


def _by_name(table: Mapping[str, str]) -> dict[str, str]:
    return {plain(name): role for role, names in table.items() for name in names.split()}


_ROLE, _OTHER_ROLE = _by_name(_USUAL), _by_name(_OTHERWISE)


class Columns:
    def __init__(self, settings: DataSettings, answer_keys: tuple[str, ...] = ()) -> None:
        """`answer_keys` are those under which the source's own reader puts the answer."""
        self.settings, self._answer_keys = settings, answer_keys
        self.mapped = {str(role): names for role, names in settings.columns.items()}
        self.ignored = {*map(plain, settings.ignore)}
        self.template = [each[:2] for each in Formatter().parse(settings.template or "")]
        """Pairs of a text, and the name that follows it."""
        self.candidates = lru_cache(256)(self._candidates)

    def count_roles(self, names: Iterable[str]) -> int:
        """How much these look like the keys of a row."""
        names = tuple(name[:200] for name in names)
        found = self._candidates(names).keys() & {"question", "answer", "image", "turns"}
        return len(found) + any(name and matching(names, name) for _, name in self.template)

    def _candidates(self, keys: tuple[str, ...]) -> dict[str, list[str]]:
        found = {role: matching(keys, names) for role, names in self.mapped.items()}
        taken = {key for role, names in found.items() for key in names if role != "id"}
        free = {key: plain(key) for key in keys if not (key in taken or plain(key) in self.ignored)}
        present = {*map(plain, keys)}
        for key, name in free.items():
            role = _ROLE.get(name)
            if name == "input" and self._has_other_question(present):
                role = "context"
            elif name == "text" and "instruction" in present:  # Alpaca's copy of the whole row.
                continue
            if role and role not in self.mapped:
                found.setdefault(role, []).append(key)
        by_name = {name: key for key, name in free.items()}
        for name in filter(by_name.__contains__, _OTHER_ROLE):
            found.setdefault(_OTHER_ROLE[name], [by_name[name]])
        if {"chosen", "rejected"} <= by_name.keys() and "answer" not in self.mapped:
            found["answer"] = [by_name["chosen"]]
        if own := [key for key in keys if key in self._answer_keys]:
            found["answer"] = own
        if "turns" not in found:
            self._add_last_resorts(found, by_name)
        if found.get("id"):
            found["id"] = [max(found["id"], key=len)]
        return {role: keys for role, keys in found.items() if keys}

    def _add_last_resorts(self, found: dict[str, list[str]], by_name: dict[str, str]) -> None:
        is_set = self.settings.question is not None or bool(self.settings.template)
        for role, names in _LAST_RESORT.items():
            is_wanted = not is_set if role == "question" else is_set or "question" in found
            if is_wanted and (keys := [by_name[name] for name in names if name in by_name]):
                found.setdefault(role, keys)

    def names_several(self, role: str, keys: list[str]) -> bool:
        """Whether the role's setting lists several keys, of which the row has these."""
        names = self.mapped.get(role, "")
        return "," in names and plain(names) not in map(plain, keys)

    def _has_other_question(self, present: set[str]) -> bool:
        others = {"question", "prompt", "query", "instruction"}
        return "question" in self.mapped or not others.isdisjoint(present)

    def absent(self, keys: Iterable[str], *, mapped: bool) -> str | None:
        """Say so if the template, or with `mapped` a role, names a key that is not among these."""
        keys = tuple(keys)
        named = {f"data.columns.{role}": names for role, names in self.mapped.items() if mapped}
        for setting, names in named.items():
            whole = any(plain(key) == plain(names) for key in keys)
            for name in [names] if whole else names.split(","):
                if not matching(keys, name) and not setting.endswith(("split", "weight")):
                    return f"{setting} names {name!r}, which no row has"
        for _, field in self.template:
            if field and not matching(keys, field) and plain(field) not in self._candidates(keys):
                return f"data.template names {field!r}, which no row has"
        return None


def is_last_resort(key: str) -> bool:
    return any(plain(key) in names for names in _LAST_RESORT.values())


def first_key(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """The key for the first of these plain names that is there and is not null."""
    present = {plain(key): key for key, value in fields.items() if value is not None}
    return next((present[name] for name in names if name in present), None)


def matching(keys: tuple[str, ...], names: str) -> list[str]:
    """The keys that a setting names: one, or several with commas between."""
    if names in keys:
        return [names]
    whole = [key for key in keys if plain(key) == plain(names)]
    return whole or [key for name in names.split(",") for key in keys if plain(key) == plain(name)]
