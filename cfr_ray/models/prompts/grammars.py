"""What all of our llguidance grammars share."""

JSON_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,16}"}
"""A schema's `x-guidance`. With no limit on whitespace, a small model may write nothing else."""
