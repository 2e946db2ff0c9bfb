"""llama-swap's file."""
