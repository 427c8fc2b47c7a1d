"""Definitions that replace their namesakes in the script of a one-process spec."""
