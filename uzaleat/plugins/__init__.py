"""Finds model plugins, and drives them through hooks that mirror the C ABI.

Nothing is imported here, so that listing the installed models loads no NumPy.
"""
