"""`forget --purge`: deleting all that came from a domain. Start at `steps.py`."""
