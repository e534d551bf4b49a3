"""From a file's bytes to rows, for each format."""
