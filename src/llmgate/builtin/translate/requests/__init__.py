"""Reads a request in any dialect as a chat request, and writes that for a backend."""
