"""Evaluations and tests: what they predict, score and keep, and when."""
