"""Changing what a domain has learned, with none of its old data."""
