"""Where and when calls go among servers that batch continuously. docs/scheduling.md explains the policy."""
