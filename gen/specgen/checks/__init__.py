"""From nodes to a valid experiment: the schema, then the rules between keys."""
