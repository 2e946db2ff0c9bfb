"""Sends bytes to a backend and reads its answer. Knows nothing of plugins."""
