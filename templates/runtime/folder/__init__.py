"""The work folder and its logs"""
