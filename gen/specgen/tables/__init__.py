"""From work folders to a table of results, and that table in several formats."""
