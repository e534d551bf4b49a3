"""The package that holds sliding.gutr."""
