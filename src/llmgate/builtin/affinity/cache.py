from xxhash import xxh3_64_intdigest as digest

from llmgate import Attempt, HintStore
from llmgate.protocol import BYTES_PER_TOKEN

_LEARNING_RATE = 0.2
_FEWEST_TOKENS_TO_LEARN_FROM = 32


class CacheModel:
    """What we believe of one backend's prompt cache, and of how fast it reads.

    A prefix's age is the bytes of prompt that have followed it there. The chance of a hit is learned for each
    doubling of age, so that no cache's size or policy has to be known. The clock that counts those bytes is itself
    a hint, so that workers that share their hints can read each other's stamps.
    """

    def __init__(self, backend: str, prefill_rate: float) -> None:
        self.clock = 0.0
        self.hit_rates: dict[int, float] = {}
        self.prefill_rate = prefill_rate
        self.evictions = 0
        self._backend = backend
        self._clock_key = digest(f"\0clock\0{backend!a}".encode())
        self._forgot_at = 0.0
        self._rate_known = False
        self._reports_hits = False

    def stamp(self, hints: HintStore, keys: list[int], size: int, *, shared: bool) -> None:
        """Notes that a prompt of `size` bytes was sent."""
        if shared:
            keys = [*keys, self._clock_key]
            if latest := hints.get(self._clock_key):
                self.clock = max(self.clock, latest[self._backend])
        self.clock += size
        hints.put(keys, self._backend, self.clock)

    def age(self, stamp: float) -> float | None:
        """None if the server has restarted since."""
        if stamp > self.clock:  # It is another worker's.
            self.clock = stamp
        return self.clock - stamp if stamp > self._forgot_at else None

    def chance(self, age: float) -> float:
        return self.hit_rates.get(int(age).bit_length(), 1.0)

    def forget(self, evictions: int) -> None:
        self.evictions, self._forgot_at = evictions, self.clock

    def seconds(self, size: int) -> float:
        return size / BYTES_PER_TOKEN / self.prefill_rate

    def learn_rate(self, attempt: Attempt, streamed: bool) -> None:
        usage = attempt.usage
        computed = usage.prompt_tokens - usage.cached_tokens
        # With no timings from the server, the wait for a stream's first event is the next best thing.
        spent = attempt.prefill or (attempt.first_event if streamed and self._reports_hits else None)
        if spent and not usage.estimated and computed >= _FEWEST_TOKENS_TO_LEARN_FROM:
            weight = _LEARNING_RATE if self._rate_known else 1
            self.prefill_rate = 1 / ((1 - weight) / self.prefill_rate + weight * spent / computed)
            self._rate_known = True

    def learn_hit(self, attempt: Attempt, age: float, held_share: float, shared_share: float) -> None:
        """Compares what was cached with the share of the prompt that we had sent there `age` bytes ago."""
        usage = attempt.usage
        self._reports_hits |= usage.cached_tokens > 0
        if usage.estimated or not self._reports_hits or held_share - shared_share < 0.1:
            return
        hit = usage.cached_tokens > usage.prompt_tokens * (held_share + shared_share) / 2
        self.hit_rates[int(age).bit_length()] = (1 - _LEARNING_RATE) * self.chance(age) + _LEARNING_RATE * hit
