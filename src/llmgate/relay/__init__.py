"""The only code that carries a call to a backend."""
