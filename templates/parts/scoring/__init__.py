"""Scorers"""
