"""The record of a run of `takeover.py`, and the plot of several."""

import json
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

CHANGE_AT = 7000
"""The request at which the teacher changes its mind, or new intents appear."""
_WINDOW, _STEP, _FEWEST_ANSWERS = 1000, 100, 50
_STYLES = {
    "steady": ("Steady teacher", "#0072b2"),
    "noisy": ("3% wrong", "#009e73"),
    "changed": ("Change of mind", "#d55e00"),
    "new": ("New intents", "#cc79a7"),
}


class Run(NamedTuple):
    decisions: np.ndarray
    agreed: np.ndarray
    alarms: list[int]

    @classmethod
    def read(cls, file: Path) -> "Run":
        record = json.loads(file.read_text())
        return cls(np.array(record["decisions"]), np.array(record["agreed"]), record["alarms"])

    @property
    def here(self) -> np.ndarray:
        """Whether each request was answered without the teacher."""
        return self.decisions == "answer"

    def agreement(self, span: slice) -> float:
        """Return the share of our own answers that agreed, or NaN if there are too few."""
        own = self.agreed[span][self.here[span]]
        return float(own.mean()) if len(own) >= _FEWEST_ANSWERS else float("nan")

    def audited(self) -> float:
        """Return the share of the sure requests that were audited."""
        audits = (self.decisions == "audit").sum()
        return float(audits / max(1, audits + self.here.sum()))


def plot(runs: dict[str, Run], file: Path) -> None:
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    share, agreement = figure.subplots(1, 2, sharex=True)
    lines = {}
    for name, run in runs.items():
        title, colour = _STYLES[name.split("-")[0]]
        ends = range(_STEP, len(run.decisions) + 1, _STEP)
        spans = [slice(max(0, end - _WINDOW), end) for end in ends]
        style = {"color": colour, "linewidth": 1.1}
        (lines[title],) = share.plot(ends, [run.here[span].mean() for span in spans], **style)
        agreement.plot(ends, [run.agreement(span) for span in spans], **style)
    lines["The promise"] = agreement.axhline(0.95, color="black", linestyle="--", linewidth=0.9)
    share.set(title="Answered without the teacher", ylim=(0, 1))
    agreement.set(title="Of those, the teacher would agree")
    for axes in (share, agreement):
        axes.axvline(CHANGE_AT, color="grey", linestyle=":", linewidth=0.9)
        axes.set(xlabel=f"Requests so far (each point covers the last {_WINDOW:,})", xlim=(0, None))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e5e5e5")
    figure.legend(
        lines.values(), lines, loc="outside lower center", ncols=5, frameon=False, fontsize=9
    )
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "takeover"}):
        figure.savefig(file, metadata={"Date": None})
