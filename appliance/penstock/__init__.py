"""Manages a Penstock target and its guests, and measures what storage they get.

The subpackages are layers, listed in pyproject.toml. Each imports only from those below it.
"""
