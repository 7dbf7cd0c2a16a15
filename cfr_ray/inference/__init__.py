"""Answering: the scheduler, the key-value cache and sampling."""
