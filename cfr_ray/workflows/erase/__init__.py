"""`cfr inbox --erase-user`: one person leaves the log. Start at `steps.py`."""
