"""What to tell the user of a row that has no question or no answer."""

import re

from cfr_ray.data.advice import quoted
from cfr_ray.data.fields.column_survey import Column, Survey
from cfr_ray.data.fields.columns import matching, plain
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import truth
from cfr_ray.errors import DataError

NO_ANSWER, NO_QUESTION = "no answer", "no question"
_ID = re.compile(r"(?i:(?:^|[\W_])(?:id|idx|index|uid|uuid|guid|qid))$|[a-z]I[dD]$")
_PANDAS_INDEX = re.compile(r"unnamed:\d.*|(index)?level\d")


def missing(row: Row, *, question: bool, answer: bool, has_images: bool) -> DataError:
    """Say what the row lacks, and survey its columns. Advice waits until all rows are seen."""
    role = "question" if question else "answer"
    kind = f"no {role}"
    if keys := row.columns.candidates(tuple(row.fields)).get(role):
        return DataError(f"{kind}: {keys[0]!r} is empty")
    text = f"{kind}: the row has {quoted(row.fields) or 'no keys'}"
    if row.cells and any(key.endswith("?") and " " in key for key in row.fields):
        return DataError(f"{text}, which look like a row. Add a header that names the columns")
    keys = free_keys(row)
    is_captioned = has_images and not question and not keys
    captions = matching(tuple(row.fields), "text") if is_captioned else []
    has: dict[str, object] = {
        "image": has_images,
        "options": "options" in row.usage.used,
        "caption": captions,
    }
    flags = [flag for key in keys if (flag := truth(row.fields[key])) is not None]
    has["no label"] = len(flags) > 1 and not any(flags) and not row.settings.none
    if answer and not captions:  # An empty list or object may be the answer.
        keys += [key for key in row.unused() if row.fields[key] in ([], {})]
    row.usage.survey.add(
        Survey(
            rows=1,
            lacking={name for name, lacks in (("question", question), ("answer", answer)) if lacks},
            beside={name for name in has if has[name]},
            columns={key: Column.of(row.fields[key]) for key in keys or captions},
        )
    )
    return DataError(text)


def free_keys(row: Row) -> list[str]:
    """The unused keys that could hold a question or an answer, which ids and indexes cannot."""

    def is_index(key: str) -> bool:
        is_unnamed = key == "column 1" and str(row.fields[key]).isdigit()
        return is_unnamed or bool(_PANDAS_INDEX.fullmatch(plain(key)) or _ID.search(key))

    return [key for key in row.others() if not (is_index(key) or plain(key).startswith("rejected"))]
