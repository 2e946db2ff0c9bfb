"""The configuration: its file, its settings, and the checks on options."""
