"""The shapes that a row may have. Each is one file, and one line in `table.py`."""
