"""Handing requests to a teacher, and taking its tasks over at a promised agreement."""
