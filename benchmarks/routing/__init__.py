"""How well each router uses a pool's prompt caches and slots."""
