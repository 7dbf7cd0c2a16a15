"""Training one expert: the loop, its schedule, optimisers and checkpoints."""
