"""Code that generated scripts hold word for word.

The linker copies a top-level definition into a script only when the script uses it.
So names are unique across these modules, imports between them carry no alias, and
nothing here reads a script's settings.
"""
