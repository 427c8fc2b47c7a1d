"""From a plan to the text of a script: templates, the linker, imports and black."""
