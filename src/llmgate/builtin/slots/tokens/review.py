"""What is worked out once a second, over all ranks that have the same models."""

from collections.abc import Mapping, Sequence

from llmgate.builtin.slots.backend_queue import BackendQueue


def review(queues: Sequence[BackendQueue], waiting: Mapping[BackendQueue, float], seconds: float, now: float) -> None:
    """`waiting` has the bytes of the conversations that wait for each. The last review was `seconds` ago."""
    pools: dict[frozenset[str], list[BackendQueue]] = {}
    for queue in queues:
        pools.setdefault(frozenset(queue.backend.models), []).append(queue)
    for pool in pools.values():
        ranks = [rank for queue in pool for rank in queue.tokens.ranks]
        excess = sum(waiting.get(queue, 0) * queue.tokens.ranks[0].tokens_per_byte.value for queue in pool)
        for rank in ranks:
            rank.prefill.expire(now)
            rank.decode.expire(now)
            rank.demand.count_kept(rank.tokens_per_byte.value, now)
            excess += rank.context + rank.demand.kept - (rank.kv_tokens or 0)
        reading = sum(rank.demand.reading(now, rank.unread_seconds) for rank in ranks)
        for rank in ranks:
            rank.demand.note_pool(excess / len(ranks), reading / len(ranks), seconds)
