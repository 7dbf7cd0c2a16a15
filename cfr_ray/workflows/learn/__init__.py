"""`learn`: from rows to a release for each domain. Start at `steps.py`."""
