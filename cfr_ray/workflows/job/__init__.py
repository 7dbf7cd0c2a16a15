"""The process of a server's job. Start at `steps.py`."""
