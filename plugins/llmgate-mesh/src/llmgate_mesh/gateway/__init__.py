"""The plugins: what runs inside the gateway."""
