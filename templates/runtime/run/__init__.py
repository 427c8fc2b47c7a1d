"""Logs and checkpoints"""
