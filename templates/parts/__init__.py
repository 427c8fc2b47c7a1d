"""Definitions that both forms of script hold, each copied whole or not at all.

They know nothing of a script: no flags, no processes and no switches. Values come in
as arguments. A folder's docstring is the heading that a script gives its definitions.
"""
