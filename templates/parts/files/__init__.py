"""Weight files and trackers"""
