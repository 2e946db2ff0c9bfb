"""Declares the hooks, loads plugins, and composes their hooks into a chain."""
