"""What each rank learns from the others that have the same models."""

from collections.abc import Mapping, Sequence

from llmgate.builtin.slots.backend_queue import BackendQueue
from llmgate.builtin.slots.tokens.rank import DECODE_GUESS, PREFILL_GUESS


def review(queues: Sequence[BackendQueue], waiting: Mapping[BackendQueue, float], seconds: float, now: float) -> None:
    """`waiting` has the bytes of the conversations that wait for each. The last review was `seconds` ago."""
    pools: dict[frozenset[str], list[BackendQueue]] = {}
    for queue in queues:
        pools.setdefault(frozenset(queue.backend.models), []).append(queue)
    for pool in pools.values():
        ranks = [rank for queue in pool for rank in queue.tokens.ranks]
        # A rank that has not been measured is taken to be as fast as the best, so that it gets calls.
        prefill = min((rank.prefill.value for rank in ranks if rank.prefill.measured), default=PREFILL_GUESS)
        decode = min((rank.decode.value for rank in ranks if rank.decode.measured), default=DECODE_GUESS)
        excess = sum(waiting.get(queue, 0) * queue.tokens.ranks[0].tokens_per_byte.value for queue in pool)
        for rank in ranks:
            rank.prefill.guess(prefill, now)
            rank.decode.guess(decode, now)
            rank.demand.count_kept(rank.tokens_per_byte.value, now)
            excess += rank.context + rank.demand.kept - (rank.kv_tokens or 0)
        for rank in ranks:
            rank.demand.note_excess(excess / len(ranks), seconds)
