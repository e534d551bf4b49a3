"""Plugins that are shared libraries with the C ABI of sdk/include/uzaleat.h."""
