"""The support code of scripts, as real Python.

The linker copies a top-level definition into a script only when the script uses it, and
fills in its `slots`. So names are unique across these modules, and imports between them
carry no alias. The docstring of each folder is its heading in a script.
"""
