"""One module or folder for each feature, with its rules and what it adds to a script."""
