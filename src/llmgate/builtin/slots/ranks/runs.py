"""Follows calls from their arrival to their end, this worker's and the others' alike."""

from cachetools import LRUCache

from llmgate import Call, Prefixes, Usage
from llmgate.builtin.slots.ranks.conversations import Conversations
from llmgate.builtin.slots.ranks.estimate import Ratio
from llmgate.builtin.slots.ranks.work import Run, Work
from llmgate.protocol import BYTES_PER_TOKEN

_OUTPUT_GUESS = 256.0


class Runs:
    def __init__(self) -> None:
        self.conversations = Conversations()
        self._outputs: LRUCache[tuple[str, str], Ratio] = LRUCache(4096)
        """The usual length of an answer, by caller and model."""

    def work_of(self, call: Call, priority: float) -> Work | None:
        """None for a call that is no work for a language model, such as making an image."""
        if not (call.generates or call.route.operation.pools):
            return None
        prompt = call.claim.prefixes or Prefixes([], [], 0, call.body.tokens() * BYTES_PER_TOKEN, 0)
        output = 0.0
        if call.generates:
            usual = self._outputs.get((call.caller.name, call.model))
            output = usual.value if usual else _OUTPUT_GUESS
            output = min(output, call.max_tokens or output)
        return Work(prompt, output, max(call.claim.slots, 1), call.stream, priority, call.caller.name)

    def arrive(self, work: Work, now: float) -> None:
        work.arrived, work.previous = now, self.conversations.previous(work.prompt)
        if work.previous is not None:
            self.conversations.arrive(work.previous, now)

    def leave(self, work: Work) -> None:
        """It was sent or it gave up, so its conversation's last turn need be kept no longer."""
        if work.previous is not None:
            work.previous.kept_until = 0

    def end(self, run: Run, now: float, usage: Usage | None) -> None:
        work = run.work
        turn = None if usage is None else self.conversations.end(work.prompt, work.previous, work.priority, now)
        run.rank.end(run, now, usage, turn)

    def learn_output(self, caller: str, model: str, tokens: float, now: float) -> None:
        usual = self._outputs.get((caller, model)) or self._outputs.setdefault((caller, model), Ratio(_OUTPUT_GUESS))
        usual.add(max(tokens, 1), 1, now)
