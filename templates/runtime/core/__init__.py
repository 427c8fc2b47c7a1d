"""Processes, seeds and the position in the run"""
