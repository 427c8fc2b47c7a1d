"""Checkpoints"""
