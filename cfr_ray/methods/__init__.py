"""Continual-learning methods, one folder each."""
