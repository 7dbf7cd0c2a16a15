import pytest

from cfr_ray.evaluation.metrics import continual_metrics
from cfr_ray.evaluation.record import Outcome, Score
from cfr_ray.evaluation.scorers import exact_match


def test_mft_is_the_diagonal_and_mfn_the_last_row():
    stages = [("a", {"a": 80}), ("b", {"a": 60, "b": 70}), ("c", {"a": 50, "b": 40, "c": 90})]
    assert continual_metrics(stages) == pytest.approx(
        {"MFT": 80, "MFN": 60, "MAA": (80 + 65 + 60) / 3, "BWT": -30}
    )


def test_the_papers_llava_row_gives_its_four_figures():
    final = {"RS": 81.28, "Med": 65.61, "AD": 54.68, "Sci": 56.89, "Fin": 91.14}
    stages = [(name, dict(list(final.items())[:n])) for n, name in enumerate(final, 1)]
    expected = {"MFT": 69.92, "MFN": 69.92, "MAA": 71.29, "BWT": 0}
    assert continual_metrics(stages) == pytest.approx(expected, abs=0.005)


def test_what_is_not_measured_or_defined_is_none():
    assert continual_metrics([("a", {"a": 80})])["BWT"] is None
    assert set(continual_metrics([("a", {"a": None})]).values()) == {None}


@pytest.mark.parametrize(
    ("answer", "references", "right"),
    [
        (" Yes. ", ["yes"], True),
        ("a  b", ["x", "A B"], True),
        ("1", ["10"], False),
        ("7", ["007"], False),
    ],
)
def test_exact_match(answer, references, right):
    assert exact_match(answer, references) is right


def test_a_row_that_could_not_be_asked_counts_as_wrong():
    score = Score.of("a", [Outcome("a", "x", ["x"]), Outcome("b", None, ["x"])])
    assert (score.accuracy, score.routing, score.unanswered) == (50, 50, 1)
    assert Score.of("a", [Outcome("b", None, ["x"])]).accuracy is None
