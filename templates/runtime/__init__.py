"""The support code of full scripts.

The linker copies a top-level definition into a script, whole, if the script uses it. So
names are unique across these modules, and imports between them carry no alias. Values
of the spec and flags come in as arguments.
"""
