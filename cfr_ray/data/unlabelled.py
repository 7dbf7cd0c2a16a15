"""Answers such as -1, which public data sets put in place of a label that they withhold."""

from cfr_ray.data.rows import Rows

_PLACEHOLDERS = ("-1", "-1.0", "-100", "?", "hidden", "[]")


def hidden_label(test: Rows, train: Rows | None) -> str | None:
    """The placeholder that every test row has as its answer, unless training rows have it too."""
    for answer in _PLACEHOLDERS if len(test) else ():
        if test.answering(answer).all() and not (train and train.answering(answer).any()):
            return answer
    return None


def about_unlabelled(train: Rows, test: Rows) -> str | None:
    """Warn of -1 where only test rows have it, or among labels that count from 0 to 2 or more."""
    if (held := test.answering("-1").sum()) and not train.answering("-1").any():
        return (
            f"only test rows have the answer -1 ({held:,} of {len(test):,}), and it is scored as "
            "a label. If it means that a row has none, remove those rows"
        )
    counts = {answer: train.answering(answer).sum() for answer in ("-2", "-1", "0", "1", "2")}
    if counts.pop("-2") or not all(counts.values()):
        return None
    return (
        f"the answer -1 often means that a row has no label, and is learned ({counts['-1']:,} of "
        f"{len(train):,} rows). If it means that here, remove those rows"
    )
