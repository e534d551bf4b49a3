"""The built-in architectures, one .gutr file each."""
