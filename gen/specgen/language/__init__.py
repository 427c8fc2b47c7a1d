"""From YAML files to nodes that know their places: short forms, `extends` and vars."""
