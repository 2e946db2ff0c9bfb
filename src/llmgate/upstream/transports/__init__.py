"""The ways to reach a backend, each behind the `Transport` protocol."""
