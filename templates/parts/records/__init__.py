"""Checks and records, which change no result"""
