"""Starts, reloads, drains and stops a gateway."""
