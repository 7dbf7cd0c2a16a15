"""What the agent's methods for keys and for erasing return. `--json` prints the same fields."""

from datetime import datetime

from cfr_ray.results import Result


class Key(Result):
    name: str
    scopes: list[str]
    domains: list[str] | None
    """None for a key that reaches every domain."""
    rate_limit: int | None
    """Requests a minute."""
    created: datetime
    no_teacher: bool = False
    """Whether its requests never go to a teacher."""


class NewKey(Key):
    key: str
    """It is given this once. Only its hash is stored."""
    warnings: list[str] = []


class Keys(Result):
    keys: list[Key]
    required: bool
    """Whether the agent's servers ask for a key. They still do when the last one is removed."""
    warnings: list[str] = []


class LearnedRows(Result):
    domain: str | None
    """None if the home is an export, which cannot tell."""
    file: str
    rows: int
    command: str | None
    """The `forget --rows` for this file. None where trained weights cannot forget single rows."""


class Erased(Result):
    requests: int
    images: int
    feedback: int
    learned: list[LearnedRows]
    warnings: list[str] = []
