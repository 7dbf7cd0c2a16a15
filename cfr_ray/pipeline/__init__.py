"""The stages that run on Ray, the same for every method."""
