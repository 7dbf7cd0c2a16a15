"""The text of a growing list of tokens."""

from collections.abc import Callable, Sequence

HALF_A_CHARACTER = "\ufffd"
"""What a tokenizer writes for bytes that do not make a whole character."""


class IncrementalText:
    """Decodes only the newest tokens, so a token costs the same however long the text is.

    They are decoded after the few before them, since a tokenizer may drop a text's first space.
    """

    def __init__(self, decode: Callable[[list[int]], str], context: Sequence[int] = ()) -> None:
        """`context` holds the tokens that the text goes on from."""
        self._decode = decode
        self._context, self._context_text = list(context), decode(list(context))
        self._pending: list[int] = []
        """The tokens since the text last ended with a whole character."""
        self._whole = ""
        """The text before the pending tokens."""
        self.text = ""

    def add(self, token: int) -> None:
        pending = [*self._pending, token]
        window = self._decode(self._context + pending)
        if window.startswith(self._context_text):
            new = window[len(self._context_text) :]
        else:  # SentencePiece blanks a whole run of byte tokens if its last character is cut.
            new = self._decode(pending)
        self.text = self._whole + new
        if new.endswith(HALF_A_CHARACTER):
            self._pending = pending
        elif new or self._decode(pending * 2):  # A space shows when doubled. A control token never.
            self._whole, self._pending = self.text, []
            self._context, self._context_text = pending, self._decode(pending)
