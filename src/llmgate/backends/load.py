"""What a server that batches continuously says of its load."""

from msgspec import Struct


class Load(Struct, frozen=True, kw_only=True):
    """One data-parallel rank's. It counts every call there, whoever sent it."""

    running: int
    waiting: int
    kv_tokens: int | None = None
    """The size of its KV memory."""
    kv_used: float = 0.0
    """The share of that memory which running calls hold, from 0 to 1."""
    computed: float | None = None
    """The prompt tokens that it has not found in its cache, since it started."""
    caches: bool = True
    """Whether it keeps prompts for later calls."""

    @property
    def tokens_in_use(self) -> int:
        return round(self.kv_used * (self.kv_tokens or 0))
