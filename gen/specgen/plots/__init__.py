"""`specgen plot`: from logs to curves."""
