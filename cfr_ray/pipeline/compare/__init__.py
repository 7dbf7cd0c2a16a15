"""`compare`: the agent's method beside its alternatives, on the same data and budget."""
