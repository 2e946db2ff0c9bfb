"""The costs that `route` predicts for a dispatch. `admit` usually follows at once, and can then use them too.

Predicting them twice costs a request 15% more CPU on ten backends (see docs/benchmarks.md).
"""

from msgspec import Struct
from msgspec.structs import replace

from llmgate import Backend, Claim, Prediction
from llmgate.builtin.slots.ranks.work import Work
from llmgate.builtin.slots.tokens.placement import Choice, by_cost

_FRESH_SECONDS = 0.005


class Forecast(Struct, eq=False):
    claim: Claim
    work: Work
    choices: list[Choice]
    made: float

    def predictions(self) -> dict[Backend, Prediction]:
        """For each backend's cheapest rank, cheapest first."""
        best: dict[Backend, Prediction] = {}
        for choice in sorted(self.choices, key=by_cost(self.claim)):
            if (backend := choice.queue.backend) not in best:
                prediction = choice.option.prediction
                best[backend] = replace(prediction, waits_for=choice.obstacle) if choice.obstacle else prediction
        return best

    def holds_for(self, claim: Claim, now: float) -> bool:
        """A later router may have waited, or have changed what the claim asks for."""
        same_work = claim.slots == self.work.answers and claim.prefixes in (None, self.work.prompt)
        return claim is self.claim and same_work and now - self.made < _FRESH_SECONDS
