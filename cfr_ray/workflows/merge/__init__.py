"""`merge`: one expert in place of several. Start at `steps.py`."""
