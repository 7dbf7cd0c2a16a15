"""Scorers, test records and the metrics of continual learning."""
