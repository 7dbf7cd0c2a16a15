"""What to tell the user of a row that has no question or no answer."""

import re

from cfr_ray.data.advice import quoted, setting
from cfr_ray.data.fields.columns import matching, plain
from cfr_ray.data.fields.row import Row
from cfr_ray.errors import DataError

NO_ANSWER = "no answer"
_SENTENCE = re.compile("[ ?\uff1f]")
_NEVER = re.compile("^rejected|(id|idx|index)$")
_LIKELY = re.compile("answer|correct|decision|label|class|truth")


def missing(row: Row, *, question: bool, answer: bool, has_images: bool) -> DataError:
    """Its advice guesses that the longest column is the question, and the last the answer."""
    role = "question" if question else "answer"
    kind = f"no {role}"
    if keys := row.columns.candidates(tuple(row.fields)).get(role):
        return DataError(f"{kind}: {keys[0]!r} is empty")
    text = f"{kind}: the row has {quoted(row.fields) or 'no keys'}"
    if row.cells and any(key.endswith("?") and " " in key for key in row.fields):
        return DataError(f"{text}, which look like a row. Add a header that names the columns")
    spare = [key for key in row.others() if not _NEVER.search(plain(key))]
    likely = [key for key in row.others() if _LIKELY.search(plain(key))]
    advice = []
    if question:
        texts = [key for key in spare if isinstance(row.fields[key], str)]
        asks = max(texts, key=lambda k: ("?" in row.fields[k], len(row.fields[k])), default=None)
        only_labels = has_images and (
            asks is None or not _SENTENCE.search(row.fields[asks].strip())
        )
        if only_labels or (has_images and answer and len(spare) == 1):
            advice.append(setting("question", "What is this?"))
        elif asks is not None:
            advice.append(setting("columns.question", asks))
            spare.remove(asks)
    elif has_images and not spare and (caption := matching(tuple(row.fields), "text")):
        advice, spare = [setting("question", "Describe the image.")], caption
    if answer and (guess := likely[:1] or _naming_an_option(row, spare) or spare[-1:]):
        advice.append(setting("columns.answer", guess[0]))
    if advice:
        text += f". Pass {' '.join(advice)} if that fits"
    if question and has_images:
        text += ". To classify images with no question, use the preset cpu-lear"
    return DataError(text)


def _naming_an_option(row: Row, keys: list[str]) -> list[str]:
    has_options = "options" in row.usage.used
    return [key for key in keys if has_options and len(str(row.fields[key])) == 1][:1]
