"""Small helpers"""
