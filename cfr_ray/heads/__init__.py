"""Experts in closed form, and how sure an answer is."""
