"""What we believe of one data-parallel rank: the prompts that it has yet to read, its memory and its speed."""

import math

from llmgate import Load, Usage
from llmgate.builtin.slots.ranks.conversations import Turn
from llmgate.builtin.slots.ranks.demand import Demand
from llmgate.builtin.slots.ranks.estimate import Ratio, share
from llmgate.builtin.slots.ranks.pause import Pause
from llmgate.builtin.slots.ranks.prefix_cache import PrefixCache
from llmgate.builtin.slots.ranks.reports import Reports
from llmgate.builtin.slots.ranks.work import Run, Work
from llmgate.protocol import BYTES_PER_TOKEN

# Guesses err towards a fast server, since that error shows at once and the other would leave it idle.
PREFILL_GUESS = 1 / 20_000
DECODE_GUESS = 1 / 100
KV_TOKENS_GUESS = 1_000_000

STEP_TOKENS = 2048
SHORTEST_STEP, LONGEST_STEP = 0.2, 1.0
FEWEST_TOKENS = 64
"""What any call counts as, for the work that it takes besides its prompt."""
FULL_MEMORY_SLOWDOWN = 2
"""A decode step reads the weights and all KV memory in use, and that memory is about twice the weights."""

_SMALLEST_SAMPLE, _FEWEST_STEPS = 256, 8
_LARGEST_SAMPLE = 16_384
_OVERDUE_SECONDS = 1.0


class Rank:
    def __init__(self, number: int | None = None) -> None:
        self.number = number
        """None if it is its server's only one."""
        self.prefill = Ratio(PREFILL_GUESS)
        self.decode = Ratio(DECODE_GUESS)
        """With the last, seconds for a token. This one is for a rank with nothing else to do."""
        self.tokens_per_byte = Ratio(1 / BYTES_PER_TOKEN)
        self.duration = Ratio(10.0)
        self.call_tokens = Ratio(STEP_TOKENS)
        self.cache = PrefixCache()
        self.reports = Reports()
        self.kv_tokens: int | None = None
        self.demand = Demand()
        self.pause = Pause()
        self.runs: dict[Run, None] = {}
        self.unread: dict[Run, None] = {}
        """Those with no first token yet, in the order that the server reads them."""
        self.context = 0.0
        """The prompt tokens of all runs."""
        self.paced_context = 0.0
        self.unknown_running = self.unknown_waiting = 0
        """Calls that did not pass through any worker."""
        self._reading_since = 0.0
        self._unread_tokens = self._paced_tokens = self._output = 0.0
        self._memory_error = self._unexplained = 0.0
        self._prefill_seconds = self._context_seconds = self._context_at = 0.0

    @property
    def calls(self) -> int:
        return len(self.runs) + self.unknown_running + self.unknown_waiting

    @property
    def memory(self) -> float:
        """The tokens of KV memory that running calls hold."""
        return max(self.cache.in_use * self.tokens_per_byte.value + self._memory_error, 0)

    @property
    def room(self) -> float:
        """The tokens of KV memory that are left, once answers have grown."""
        return (self.kv_tokens or math.inf) * self.reports.servers - self.memory - self._output / 2

    @property
    def has_unpaced_calls(self) -> bool:
        return self.unknown_running > 0 or self.context > self.paced_context + 1

    @property
    def has_paced_unread(self) -> bool:
        return self._paced_tokens > 1

    @property
    def unread_seconds(self) -> float:
        """The whole prefill of the calls that have no first token yet."""
        return self._unread_tokens * self.prefill.value

    def slowdown(self, context: float) -> float:
        return FULL_MEMORY_SLOWDOWN * context / (self.kv_tokens or KV_TOKENS_GUESS)

    def backlog(self, now: float) -> float:
        """The prompt tokens that it has yet to read."""
        return self._unread_tokens - self._progress(now) + self.unknown_waiting * self.call_tokens.value

    def wait(self, now: float) -> float:
        """The seconds until it would begin a new prompt. One that is late is expected to be as late again."""
        late, first = 0.0, next(iter(self.unread), None)
        if first is not None and self._watched(first) and (len(self.unread) > 1 or not first.begun):
            late = now - self._reading_since - 2 * first.uncached * self.prefill.value - 2 * _OVERDUE_SECONDS
        return self.backlog(now) * self.prefill.value + max(late, 0)

    def opens_in(self, now: float, *, background: bool = False) -> float:
        """The seconds until about one step of prefill is left. It is infinite if only a first token can tell."""
        while self.unread and not self._watched(first := next(iter(self.unread))) and self._overdue(first, now, 0):
            self._read_up_to(first, self._reading_since + first.uncached * self.prefill.value)
        seconds, unknown = self.prefill.value, self.unknown_waiting * self.call_tokens.value
        allowed = (min(max(STEP_TOKENS * seconds, SHORTEST_STEP), LONGEST_STEP) + 2 * self.reports.latency) / seconds
        allowed += 2 * (self.reports.servers - 1) * self.call_tokens.value
        if background:
            ours = self._unread_tokens + unknown
        else:
            # To wait for calls that do not wait for us would starve ours. Half, so that two gateways do not escalate.
            ours, allowed = self._paced_tokens, allowed + unknown / 2
        if ours <= allowed:
            return 0.0
        if not self.unread or not (background or first.paced) or ours - first.uncached > allowed:
            return math.inf
        return max((ours - self._progress(now) - allowed) * seconds, 0.0)

    def needs_report(self, now: float) -> bool:
        """Whether only the server's own count can show that it has gone on to the next prompt."""
        first = next(iter(self.unread), None)
        return first is not None and (not first.work.streams or self._overdue(first, now))

    def start(self, work: Work, now: float, *, paced: bool, timed: bool = True) -> Run:
        prompt, cache, scale = work.prompt, self.cache, self.tokens_per_byte.value
        depth = cache.match(prompt)
        uncached = (prompt.size - (prompt.sizes[depth - 1] if depth else 0)) * scale
        self._unexplained -= uncached
        if self.unread and not (first := next(iter(self.unread))).work.streams and self._has_read(first, now):
            self._read_up_to(first, now)
        idle_since, tokens = cache.idle_since(prompt, depth), prompt.size * scale
        uncached = max(uncached, FEWEST_TOKENS)
        node = cache.acquire(prompt)
        then = idle_since, bool(self.unread), self.reports.changes
        run = Run(work, self, now, paced, timed, scale, tokens, uncached, node, *then)
        self._count(run, 1, now)
        self.runs[run] = None
        self._mark(run, now)
        self.call_tokens.add(uncached, 1, now)
        if timed and (self._watched(run) or self.prefill.measured):  # Or nothing would say when it was read.
            if not self.unread:
                self._reading_since = now
            self.unread[run] = None
            self._count_unread(run, 1)
        self._evict()
        return run

    def first_token(self, run: Run, now: float) -> None:
        if run in self.unread:
            self._read_up_to(run, now, learn=1)
        self._mark(run, now)

    def end(self, run: Run, now: float, usage: Usage | None, turn: Turn | None) -> None:
        """`usage` is None for a call that did not finish."""
        scale, unread = self.tokens_per_byte.value, run in self.unread
        if unread and usage is not None:
            # All of its time is an upper bound on its prefill.
            sooner = now - self._reading_since < self._tokens_up_to(run) * self.prefill.value
            self._read_up_to(run, now, learn=1 if sooner or usage.completion_tokens <= _FEWEST_STEPS else 0)
        elif unread:
            if run is next(iter(self.unread)):
                self._reading_since = now
            del self.unread[run]
            self._count_unread(run, -1)
        del self.runs[run]
        if turn is not None:
            self.demand.add_turn(turn, now)
        self._count(run, -1, now)
        if usage is not None:
            if run.timed:
                self._learn(run, usage, now)
            self.cache.fill(int(usage.completion_tokens / scale) + run.work.prompt.unkeyed, now)
        self.cache.release(run.node, now, turn, int(run.uncached / scale) if unread and usage is None else 0)
        self._evict()

    def report(self, load: Load | None, asked: float, now: float) -> None:
        """Corrects the model by what the server said, in answer to a question that was sent at `asked`."""
        before = self.reports.last
        self.reports.add(load, now - asked)
        if load is None:
            self.unknown_running = self.unknown_waiting = 0
            self._memory_error = 0.0
            return
        self.kv_tokens = load.kv_tokens
        if before is not None and before.computed is not None and load.computed is not None:
            self._note_computed(load.computed - before.computed, now)
        known = sum(run.work.answers for run in self.runs if run.sent < asked)
        unknown = max(load.running + load.waiting - sum(run.work.answers for run in self.runs), 0)
        self.unknown_waiting = min(unknown, load.waiting)
        self.unknown_running = unknown - self.unknown_waiting
        waiting = self._acknowledge(load, known - load.running, asked, now)
        settled = (run for run in self.runs if run.sent < run.marked < asked or self.reports.should_show(run, now))
        self.reports.compare(sum(1 for _ in settled), load.running + load.waiting)
        if load.kv_tokens:
            held = self.cache.in_use * self.tokens_per_byte.value - waiting
            self._memory_error = load.kv_used * load.kv_tokens - max(held, 0)
        self._evict()

    def forget_cache(self) -> None:
        self.cache.evict_to(0)
        self._unexplained = 0.0

    def _mark(self, run: Run, now: float) -> None:
        run.marked, run.prefill_before = now, self._prefill_seconds
        run.context_before = self._context_seconds + self.context * (now - self._context_at)

    def _acknowledge(self, load: Load, unseen: int, asked: float, now: float) -> float:
        """Takes as read the prompts before the last that the server has begun. Returns the memory of the later ones."""
        waiting, memory, begun = load.waiting, 0.0, None
        for run in reversed(self.unread):
            if begun is not None:
                if not run.work.streams or self._overdue(run, now):
                    self._read_up_to(run, now, learn=0.85)
                    break
            elif run.sent >= asked:
                memory += run.tokens
            elif waiting > 0 or (unseen > 0 and not self.reports.should_show(run, now)):
                waiting, unseen, memory = waiting - run.work.answers, unseen - run.work.answers, memory + run.tokens
            else:
                begun, run.begun = run, True
        return memory

    def _note_computed(self, computed: float, now: float) -> None:
        """What it computed beyond our prediction has taken room in its cache, whoever caused it."""
        if computed < 0:  # It has restarted.
            return self.forget_cache()
        self._unexplained = max(self._unexplained + computed, -2 * self._unread_tokens - 8 * STEP_TOKENS)
        if self._unexplained > 0:
            self.cache.fill(int(self._unexplained / self.tokens_per_byte.value), now)
            self._unexplained = 0.0
        return None

    def _learn(self, run: Run, usage: Usage, now: float) -> None:
        work = run.work
        self.duration.add(now - run.sent, 1, now)
        if not usage.estimated and work.answers == 1 and run.tokens >= _SMALLEST_SAMPLE:
            scale = self.tokens_per_byte.value
            # A body may be mostly fields that the server ignores, so no one call counts for much.
            size, ratio = min(work.prompt.size, _LARGEST_SAMPLE), usage.prompt_tokens / work.prompt.size
            self.tokens_per_byte.add(size * min(max(ratio, scale / 3, 1 / 16), 1), size, now)
            self.prefill.rescale(self.tokens_per_byte.value / scale)
            expected = 1 - run.uncached / run.tokens
            if run.idle_since is not None and 0 < usage.cached_tokens < usage.prompt_tokens * (expected - 0.25):
                self.cache.evict_idle_since(run.idle_since)
        steps = usage.completion_tokens / work.answers - 1
        elapsed = now - run.marked
        spent = elapsed - (self._prefill_seconds - run.prefill_before)
        if steps >= _FEWEST_STEPS and spent > elapsed / 3:  # Otherwise most steps were spent on prompts.
            context = (self._context_seconds - run.context_before) / elapsed
            self.decode.add(spent, steps * (1 + self.slowdown(context)), now)

    def _read_up_to(self, last: Run, now: float, *, learn: float = 0) -> None:
        """The server reads in order. `learn` is the share of the time since the last first token that this took."""
        tokens, seconds = self._tokens_up_to(last), now - self._reading_since
        if learn and (tokens >= _SMALLEST_SAMPLE or last.queued):
            believable = 4 * (seconds + SHORTEST_STEP) / self.prefill.value
            self.prefill.add(seconds * learn, min(tokens, believable), now)
        self._prefill_seconds += (spent := min(seconds, tokens * self.prefill.value))
        self.demand.add_prefill(spent, now)
        self._reading_since = now
        while last in self.unread:
            del self.unread[run := next(iter(self.unread))]
            self._count_unread(run, -1)
        self._evict()

    def _tokens_up_to(self, last: Run) -> float:
        tokens = 0.0
        for run in self.unread:
            tokens += run.uncached * self.tokens_per_byte.value / run.tokens_per_byte
            if run is last:
                break
        return tokens

    def _progress(self, now: float) -> float:
        """How far it is through the first unread prompt. No guess goes past that, since the guess may be wrong."""
        first = next(iter(self.unread), None)
        return 0.0 if first is None else min(first.uncached, (now - self._reading_since) / self.prefill.value)

    def _watched(self, run: Run) -> bool:
        return run.work.streams or self.reports.last is not None

    def _has_read(self, first: Run, now: float) -> bool:
        return first.begun and len(self.unread) == 1 and self._overdue(first, now, 0)

    def _overdue(self, run: Run, now: float, margin: float = _OVERDUE_SECONDS) -> bool:
        return now - self._reading_since > run.uncached * self.prefill.value + margin

    def _count(self, run: Run, sign: int, now: float) -> None:
        self._context_seconds += self.context * (now - self._context_at)
        self._context_at = now
        self.context += sign * run.tokens
        self.cache.count_in_use(sign * run.work.prompt.unkeyed)
        self.paced_context += sign * run.tokens * run.paced
        self._output += sign * run.work.output * run.work.answers

    def _count_unread(self, run: Run, sign: int) -> None:
        self._unread_tokens += sign * run.uncached
        self._paced_tokens += sign * run.uncached * run.paced
        if not self.unread:
            self._unread_tokens = self._paced_tokens = 0.0

    def _evict(self) -> None:
        tokens = 0 if (load := self.reports.last) and not load.caches else self.kv_tokens or KV_TOKENS_GUESS
        # A prompt evicts nothing until it is read, since the server may yet refuse it.
        self.cache.evict_to((tokens - self._output + self._unread_tokens) / self.tokens_per_byte.value)


def share_speeds(ranks: list[Rank]) -> None:
    """A rank that has not been measured is taken to be as fast as the best, so that it gets calls."""
    if len({(rank.prefill.measured, rank.decode.measured) for rank in ranks}) > 1:
        share([rank.prefill for rank in ranks])
        share([rank.decode for rank in ranks])
