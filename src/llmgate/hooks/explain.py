"""A chain for a dry run. It reports what each step does, and runs only the hooks that must be free of effects."""

import contextlib
import copy
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from llmgate.backends.backend import Backend
from llmgate.call import Call
from llmgate.claim import Prediction
from llmgate.hooks.candidates import Candidates
from llmgate.hooks.chain import Chain, Step
from llmgate.reply import Reply

Report = Callable[[tuple[str, str, str]], None]
"""Takes a step, who takes it, and its effect."""


def explaining(chain: Chain, report: Report) -> Chain:
    def request(call: Call) -> Call:
        report(("request", call.caller.name, f"{call.path}, model {call.model!r}"))
        return call

    def rewrite(step: Step) -> Step:
        async def run(call: Call) -> Any:
            if isinstance(result := await step.ask(call), Call):
                report(("rewrite", step.plugin, "; ".join(_changes(call, result)) or "no change"))
            return result

        return Step(step.plugin, run)

    def route(step: Step) -> Step:
        async def run(call: Call, backends: list[Backend]) -> Any:
            if isinstance(result := await step.ask(call, backends), list | tuple):
                report(("route", step.plugin, ", ".join(getattr(b, "name", "?") for b in result) or "none"))
            return result

        return Step(step.plugin, run)

    @contextlib.asynccontextmanager
    async def handle(call: Call) -> AsyncIterator[Reply]:
        report(("handle", "", f"{' > '.join(step.plugin for step in chain.steps['handle'])} (not run)"))
        backends = Candidates(call, [route(step) for step in chain.route])
        await backends.refresh()
        for name, prediction in call.claim.predictions.items():
            report(("predict", name, _predicted(prediction, call.claim.savings.get(name, 0))))
        best = backends[0]
        why = call.claim.reasons.get(best.name, "ranked first")
        report(("likely", best.name, f"{why}; it is asked for {best.models.get(call.model, call.model)!r}"))
        yield Reply()

    dry = copy.copy(chain)
    dry.rewrite, dry.handle, dry.observe = [Step("", request), *map(rewrite, chain.rewrite)], handle, []
    return dry


def _changes(before: Call, after: Call) -> Iterator[str]:
    if after.model != before.model:
        yield f"model {before.model!r} becomes {after.model!r}"
    if after.body.raw != before.body.raw:
        yield f"body of {len(before.body.raw)} bytes becomes one of {len(after.body.raw)}"
    yield from (f"notes {name}" for name, note in after.notes.items() if note is not before.notes.get(name))


def _predicted(p: Prediction, saving: float) -> str:
    wait = f"wait {p.wait:.2f} s{f' for {p.waits_for}' if p.waits_for else ''}"
    times = f"{wait}, prefill {p.prefill:.2f} s, decode {p.decode:.2f} s, delay to others {p.delay:.2f} s"
    tokens = f"{p.cached_tokens} of {p.prompt_tokens} tokens cached, {p.tokens_in_use} in use"
    return f"cost {p.cost - saving:.2f}: {times}; {tokens}"
