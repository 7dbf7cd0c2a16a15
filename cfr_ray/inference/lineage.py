"""Where an expert comes from, by which evidence on one expert is known to count for another."""

from typing import NamedTuple


class Lineage(NamedTuple):
    origin: str
    """It changes when a domain is learned afresh, relabelled or merged."""
    steps: int
    """How many bodies of data the expert has learned."""

    def continues(self, earlier: "Lineage") -> bool:
        """Return whether this is the earlier expert, or that expert with more rows."""
        return self.origin == earlier.origin and self.steps >= earlier.steps
