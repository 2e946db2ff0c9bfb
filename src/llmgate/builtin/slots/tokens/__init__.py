"""Tokens as a model of capacity, for servers that batch continuously. docs/scheduling.md explains the policy."""
