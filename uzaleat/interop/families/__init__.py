"""The built-in families. Where a config lacks an option, its default is that of transformers."""
