"""What a call would cost on a rank, and what it would have to wait for there."""

from msgspec import Struct

from llmgate import Prediction
from llmgate.builtin.slots.ranks.rank import STEP_TOKENS, Rank
from llmgate.builtin.slots.ranks.work import Work
from llmgate.builtin.slots.waiter import BACKGROUND, MEMORY, WARM

# The weights of the cost. A second of the call's own wait counts as 1.
PREFILL_WEIGHT = 2.0
"""Later calls wait for it too."""
DECODE_WEIGHT = 0.15
DELAY_WEIGHT = 0.09
EVICTION_WEIGHT = 12.0
"""For a second of prefill, on a rank that conversations fill. It falls with the fourth power of how full that is."""
MOST_STRETCH = 4.0
LONG_QUEUE, LONG_WAIT = 4, 20.0
"""With this many waiters for each rank, or after this many seconds, the harm to other calls counts half."""

COLD_SHARE = 0.25
"""A call is cold if more than this share of its prompt is not cached."""
HOLD_PER_PREFILL = 40.0
HOLD_PER_EXCESS, HOLD_PER_CACHE = 0.42, 0.3
"""With the prefill speed, these give about the wait that every call would have if the caches thrashed."""
THRASHING_ABOVE, HOLD_PER_THRASHING_CACHE = 0.75, 1.8
"""If prompts still take more than this share of the time, holds are too short for any conversation to stay warm."""
SPARE_BELOW = 0.38
"""A rank that spends less of its time on prompts than this can afford to read some twice."""


class Option(Struct, gc=False):
    """One rank, as one call sees it."""

    rank: Rank
    prediction: Prediction
    uncached: float
    obstacle: str
    """Why it cannot go now, whatever the rank's backlog."""


class Outlook(Struct):
    """What all options of one moment have in common."""

    now: float
    longest_hold: float
    ahead: dict[Rank, float] = {}
    """The seconds that earlier waiters are expected to take on each rank."""
    waiters_per_rank: float = 0.0


def option(work: Work, rank: Rank, outlook: Outlook, slot_wait: float, weight: float) -> Option:
    """`weight` is the backend's."""
    now, ahead = outlook.now, outlook.ahead.get(rank, 0) + slot_wait
    prompt, scale, seconds = work.prompt, rank.tokens_per_byte.value, rank.prefill.value
    depth = rank.cache.match(prompt)
    tokens, cached = prompt.size * scale, prompt.sizes[depth - 1] * scale if depth else 0.0
    uncached, output = tokens - cached, work.output * work.answers
    wait, obstacle, crowding = rank.wait(now) + ahead, "", 0.0
    if rank.kv_tokens and tokens < rank.kv_tokens:  # No wait would make room for a larger one.
        kept, held = rank.demand.kept, rank.context + rank.demand.kept + tokens
        crowding = min(held / rank.kv_tokens, 1) ** 4 * min(3 * kept / max(held, 1), 1)
        short = tokens + output - rank.room
        if short > 0 and rank.calls and (short := short - rank.cache.shared(prompt, depth) * scale) > 0:
            wait = max(wait, ahead + rank.duration.value * min(short / max(rank.memory, 1), 1))
            obstacle = "" if _may_wait_at_server(work, rank, tokens + output) else MEMORY
        if uncached > max(tokens * COLD_SHARE, STEP_TOKENS) and (
            hold := _hold(work, rank, uncached, outlook.longest_hold, now)
        ):
            wait, obstacle = max(wait, hold), WARM
    # Answers advance only in the time that prompts leave.
    stretch = 1 / max(1 - rank.demand.reading(now, rank.unread_seconds), 1 / MOST_STRETCH)
    prefill, step = uncached * seconds, rank.decode.value
    decode = stretch * work.output * step * (1 + rank.slowdown(max(rank.context, rank.memory) / weight + tokens))
    delay = stretch * rank.calls / weight * (prefill + output * step * rank.slowdown(tokens))
    # With a long queue, another call would take the rank, and do the same harm.
    avoidable = 1 / (1 + (outlook.waiters_per_rank / LONG_QUEUE) ** 2 + (max(now - work.arrived, 0) / LONG_WAIT) ** 2)
    harm = DELAY_WEIGHT * delay + EVICTION_WEIGHT * crowding * prefill
    cost = wait + PREFILL_WEIGHT * prefill + DECODE_WEIGHT * decode + avoidable * harm
    prediction = Prediction(round(tokens), round(cached), wait, prefill, decode, delay, cost, round(rank.memory))
    return Option(rank, prediction, uncached, obstacle)


def _may_wait_at_server(work: Work, rank: Rank, tokens: float) -> bool:
    """Calls that do not wait for us could keep the memory full for ever, so ours join the server's queue."""
    ours_fit = rank.paced_context < 1 or rank.paced_context + tokens <= (rank.kv_tokens or 0)
    others_first = rank.unknown_waiting > 0 or (rank.has_unpaced_calls and not rank.has_paced_unread)
    return ours_fit and others_first and work.priority != BACKGROUND


def _hold(work: Work, rank: Rank, uncached: float, longest: float, now: float) -> float:
    """The seconds for which a cold call must still wait, because it would evict a conversation that will return."""
    kv_tokens, scale = rank.kv_tokens or 0, rank.tokens_per_byte.value
    thrashing = max(rank.demand.pool_reading - THRASHING_ABOVE, 0) / (1 - THRASHING_ABOVE)
    per_cache = HOLD_PER_CACHE + thrashing * (HOLD_PER_THRASHING_CACHE - HOLD_PER_CACHE)
    excess = rank.demand.excess
    of_cache = min(per_cache * kv_tokens, 1.5 * excess + kv_tokens / 8)  # While all nearly fits, a hold saves little.
    tokens = min(HOLD_PER_PREFILL * uncached, HOLD_PER_EXCESS * excess + of_cache)
    left = min(tokens * rank.prefill.value, longest) - max(now - work.arrived, 0)
    left = min(left, rank.demand.falls_to(SPARE_BELOW, now, rank.unread_seconds))
    evicted = rank.cache.size + (uncached + work.output * work.answers - kv_tokens) / scale
    return left if left > 0 and rank.cache.evicts_kept(evicted, now, work.priority, work.previous) else 0.0


def reason_for(cached: float, tokens: float) -> str:
    return f"lowest predicted cost, with {cached / tokens:.0%} cached" if cached > 0 else "lowest predicted cost"
