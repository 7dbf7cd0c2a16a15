"""What `Agent.label` returns. `--json` prints the same fields."""

from cfr_ray.results import Result


class Labelled(Result):
    out: str
    model: str
    rows: int
    """Those in `out`."""
    model_labelled: int
    """Those of them that the teacher answered. The others came with an answer."""
    asked: int
    """The answers that this run has paid for. Equal rows share one."""
    prompt_tokens: int
    completion_tokens: int
    left: int
    """Rows that still have no answer. The same command asks for just these."""
    withheld: int = 0
    """Rows that were not sent, since they are nearest to a barred domain."""
    problems: list[str] = []
    """Why rows are left."""
    warnings: list[str] = []
