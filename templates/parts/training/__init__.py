"""Losses, parameters and wrappers"""
