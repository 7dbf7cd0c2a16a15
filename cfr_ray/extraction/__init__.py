"""Answers that are JSON objects: their fields, their schema, and how sure each field is."""
