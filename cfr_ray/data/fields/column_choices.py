"""One message for a file whose question or answer is in a column of no usual name."""

import re

from cfr_ray.data.advice import quoted, setting
from cfr_ray.data.fields.column_survey import Survey
from cfr_ray.data.fields.columns import plain

_LIKELY = re.compile("answer|correct|decision|label|class|truth|categor|intent|topic|sentiment")
_FITS_A_TEMPLATE = re.compile(r"[^\W\d][\w -]*")
_MOST_CHOICES = 12


def choices(survey: Survey) -> str:
    """Each way to read the rows, with its settings and example values. Empty if there is none."""
    ways = _answer_choices(survey) if "answer" in survey.lacking else _question_choices(survey, [])
    offers = ", or ".join(f"{settings} {effect}" for settings, effect in ways)
    text = f". Pass {offers}" if offers else ""
    if "question" in survey.lacking and "image" in survey.beside:
        text += ". To classify images with no question, use the preset cpu-lear"
    return text


def _answer_choices(survey: Survey) -> list[tuple[str, str]]:
    keys = _answer_columns(survey)
    flags = [key for key, column in survey.columns.items() if column.flags == column.filled]
    ways = [([key], f"to learn {_shown(survey, key)}", "") for key in keys[:_MOST_CHOICES]]
    if len(flags) > 1:
        as_labels = f"to learn the names of those of {quoted(flags)} that hold 1"
        more = f" {setting('lists', 'labels')}"
        if "no label" in survey.beside:
            more += f" {setting('none', 'none')}"
            as_labels += " (a row with none is out of scope)"
        ways.insert(0, (flags, as_labels, more))
    fields = [key for key, column in survey.columns.items() if not column.questions]
    is_asked = "question" not in survey.lacking or "image" in survey.beside
    if is_asked and len(fields) > max(len(flags), 1):
        ways.append((fields, "to learn these as one JSON object", ""))

    found = []
    for answers, effect, more in ways:
        settings = setting("columns.answer", *answers) + more
        if "caption" in survey.beside:
            found.append((f"{setting('question', 'Describe the image.')} {settings}", effect))
        elif "question" not in survey.lacking:
            found.append((settings, effect))
        elif asking := _question_choices(survey, answers):
            found.append((f"{asking[0][0]} {settings}", f"{asking[0][1]} and {effect}"))
    return found


def _answer_columns(survey: Survey) -> list[str]:
    """The likeliest first. A column that never varies is offered only if no other does."""
    columns = survey.columns

    def rank(key: str) -> tuple[bool, ...]:
        column = columns[key]
        names_an_option = "options" in survey.beside and max(map(len, column.examples)) == len(
            "'A'"
        )
        is_first = "question" in survey.lacking and key == next(iter(columns))
        is_likely = bool(_LIKELY.search(plain(key)))
        return column.filled < survey.rows, not is_likely, not names_an_option, is_first

    varied = [key for key, c in columns.items() if len(c.examples) > 1 or c.filled < survey.rows]
    needs_question = "question" in survey.lacking and "image" not in survey.beside
    has_enough = len(varied) > needs_question
    return sorted(varied if has_enough else columns, key=rank)


def _question_choices(survey: Survey, answers: list[str]) -> list[tuple[str, str]]:
    """The ways to ask, where these columns are the answer."""
    columns = survey.columns
    texts = [key for key, c in columns.items() if c.texts == c.filled and key not in answers]
    texts.sort(key=lambda key: -columns[key].filled)
    keys = [key for key in texts if 2 * columns[key].sentences >= columns[key].filled]
    fixed = [(setting("question", "What is this?"), "to ask that of every image")]
    if not keys and "image" not in survey.beside:
        keys = [] if any(columns[key].sentences for key in answers) else texts
    if any(columns[key].questions for key in answers):
        keys = [key for key in keys if columns[key].questions]
    ways = [(setting("columns.question", k), f"to ask {_shown(survey, k)}") for k in keys]
    ways = ways[:_MOST_CHOICES]
    sentences = [key for key in keys if columns[key].sentences]
    if len(sentences) > 1 and all(map(_FITS_A_TEMPLATE.fullmatch, sentences)):
        template = "\\n".join(f"{{{key}}}" for key in sentences)
        ways.insert(0, (setting("template", template), f"to ask {quoted(sentences)} together"))
    if "image" not in survey.beside:
        return ways
    return ways + fixed if any(columns[key].questions for key in keys) else fixed + ways


def _shown(survey: Survey, key: str) -> str:
    column = survey.columns[key]
    empty = survey.rows - column.filled
    gaps = f"; empty in {empty:,} of {survey.rows:,} rows" if empty else ""
    return f"{key!r} (such as {', '.join(column.examples)}{gaps})"
