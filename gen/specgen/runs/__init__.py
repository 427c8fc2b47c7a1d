"""Reading work folders, and telling which of their runs belong together."""
