"""Keeping a control token that a user types, such as `</s>`, as text."""

import re
from collections.abc import Iterable
from typing import Any

_STAND_IN = "<|cfr_literal_{}|>"


class ControlTokens:
    """Gives the tokeniser a stand-in for each control token, which `spell` turns into text."""

    def __init__(self, tokenizer: Any, image_tokens: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        special = (each.content for each in tokenizer.added_tokens_decoder.values() if each.special)
        # Users could type a stand-in too, so the stand-ins' prefix is escaped like a control.
        always = {*image_tokens, _STAND_IN.partition("{")[0]}
        ordered = sorted({*special, *always}, key=lambda text: (-len(text), text))
        self._stand_ins = {text: _STAND_IN.format(index) for index, text in enumerate(ordered)}
        self._all = _any_of(ordered)
        self._always = _any_of(text for text in ordered if text in always)
        tokenizer.add_tokens(list(self._stand_ins.values()), special_tokens=True)
        self._texts = {
            tokenizer.convert_tokens_to_ids(stand_in): text
            for text, stand_in in self._stand_ins.items()
        }

    def escape(self, text: str) -> str:
        return self._all.sub(self._stand_in, text)

    def escape_images(self, text: str) -> str:
        """For a prompt with no template, whose writer means the other control tokens."""
        return self._always.sub(self._stand_in, text)

    def break_up(self, text: str) -> tuple[str, int]:
        """For a tokeniser without the stand-ins: each gets a zero-width space. With their count."""
        return self._all.subn(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def spell(self, tokens: Iterable[int]) -> list[int]:
        ids: list[int] = []
        for token in tokens:
            if text := self._texts.get(token):
                for piece in (text[:1], text[1:]):  # In two, it is no control token.
                    ids += self._tokenizer.encode(piece, add_special_tokens=False)
            else:
                ids.append(token)
        return ids

    def _stand_in(self, match: re.Match[str]) -> str:
        return self._stand_ins[match[0]]


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)))
