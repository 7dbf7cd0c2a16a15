"""Releases and their artifacts, kept in MLflow."""
