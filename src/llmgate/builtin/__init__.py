"""The built-in plugins. Each is an entry point, uses only the public API, and imports no other."""
