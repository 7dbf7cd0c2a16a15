"""One problem for a file whose rows lack a question or an answer, in place of one for each row."""

from collections.abc import Sequence

from cfr_ray.data.chunk_check import CheckedChunk
from cfr_ray.data.containers.table_rows import ABOVE_HEADER
from cfr_ray.data.fields.column_choices import choices
from cfr_ray.data.fields.column_survey import Survey
from cfr_ray.data.fields.missing import NO_ANSWER, NO_QUESTION
from cfr_ray.data.problems import Problem, Problems


def lacking_column(chunks: Sequence[CheckedChunk], problems: Problems) -> Problem | None:
    """Return the file's problem, if it has one, and remove those that it stands for.

    It has one if no row is good, or if some rows show that others' labels are not one-hot.
    """
    survey = Survey()
    for checked in chunks:
        survey.add(checked.usage.survey)
    has_good_rows = any(len(checked.index) for checked in chunks)
    seemed_one_hot = "answer" in survey.lacking and any(each.usage.one_hot for each in chunks)
    if not survey.rows or (has_good_rows and not seemed_one_hot):
        return None
    first = problems.first(NO_QUESTION if "question" in survey.lacking else NO_ANSWER)
    for role in survey.lacking:
        problems.remove(f"no {role}")
    if ABOVE_HEADER in problems.kinds:  # A row was taken for the header, so no advice would fit.
        first = problems.first(ABOVE_HEADER)
        problems.remove(ABOVE_HEADER)
        return Problem(first.place, first.message, whole_file=True)
    cause = ", which are not all 0 or 1 as in other rows" * seemed_one_hot
    return Problem(first.place, first.message + cause + choices(survey), whole_file=True)
