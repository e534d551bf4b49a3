"""From what the user named to files: folders and globs, source code, .gitignore, and data sets on the hub."""
