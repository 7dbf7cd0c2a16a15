"""A server learns from the answers of a teacher in its own log. Start at `learner.py`."""
