"""Calibrating a head that grows by small batches of mostly hard rows.

One such batch has too few sure answers to show what a wide lead is worth. So the cross-validated
answers of the latest batches are kept, as three numbers each, and the calibration fits them all.
"""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from cfr_ray.data.weights import Files
from cfr_ray.heads.calibration import Calibration

_FILE, _KEPT_ROWS = "head-evidence.safetensors", 2000


def recalibrated(
    earlier: Mapping[str, bytes], evidence: np.ndarray
) -> tuple[Calibration | None, Files]:
    """Return the calibration, and the file to store beside the head's moments for the next batch.

    `evidence` has the lead, the top score and the mark of each of the batch's answers.
    """
    kept = [safetensors.numpy.load(earlier[_FILE])["evidence"]] if _FILE in earlier else []
    pooled = np.concatenate([*kept, evidence])[-max(_KEPT_ROWS, len(evidence)) :]
    leads, tops, marks = pooled.T
    files = {_FILE: safetensors.numpy.save({"evidence": np.ascontiguousarray(pooled)})}
    return Calibration.fit(leads, np.floor(marks), tops), files


def kept_evidence(head_files: Mapping[str, bytes]) -> Files:
    """Return the file that `recalibrated` stored among these, if any."""
    return {name: content for name, content in head_files.items() if name == _FILE}
