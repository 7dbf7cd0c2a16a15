"""`upgrade`: an agent's domains, learned again into a new agent. Start at `steps.py`."""
