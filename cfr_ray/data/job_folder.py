"""Ray deletes a job's working directory after the job, so nothing may be kept there."""

from itertools import pairwise
from pathlib import Path

from cfr_ray.errors import InputError


def refuse_temporary(path: Path, what: str, advice: str) -> None:
    if ("runtime_resources", "working_dir_files") in pairwise(path.parts):
        raise InputError(
            f"{what} {path} is in the job's temporary working directory, which Ray deletes. "
            + advice
        )
