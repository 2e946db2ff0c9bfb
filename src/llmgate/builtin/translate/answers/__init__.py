"""Reads a backend's answer block by block, and writes it in the client's dialect."""
