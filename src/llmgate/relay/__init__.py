"""Innermost in `attempt`: sends a call to its backend, and reads the answer."""
