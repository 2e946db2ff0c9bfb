"""The warnings of `llmgate check`."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from llmgate import Caller, Gateway, Pool, matches
from llmgate_ledger.pricing import Policies, Pricing
from llmgate_ledger.rates import UNITS


def warnings(gateway: Gateway, callers: Sequence[Caller], pricing: Pricing, policies: Policies) -> Iterator[str]:
    if callers and gateway.lists_every_caller:
        names, teams = {caller.name for caller in callers}, {caller.team for caller in callers if caller.team}
        yield from (f"no key is named {name!r}." for name in _unmatched(policies.callers, names))
        yield from (f"no key is in the team {name!r}." for name in _unmatched(policies.teams, teams))
    limits = policies.limit_anyone or any(caller.monthly_budget is not None for caller in callers)
    effect = "callers with a balance or a budget cannot use it" if limits else "it is free"
    pool = gateway.pool
    for model, backends in pool.models().items():
        unpriced = [backend.name for backend in backends if not _has_price(pricing, pool, model, backend.name)]
        if len(unpriced) == len(backends):
            yield f"the model {model!r} has no price, so {effect}."
        else:
            yield from (f"the model {model!r} has no price on {name!r}, so {effect} there." for name in unpriced)
    if pool:
        yield from (f"no backend is named {name!r}." for name in _unmatched(pricing.backends, {b.name for b in pool}))
    if pool and all(backend.models_known for backend in pool):
        models = {name for model in pool.models() for name in pool.names(model)}
        priced = dict.fromkeys(glob for table in (pricing.models, *pricing.backends.values()) for glob in table)
        for name in _unmatched(priced, models):
            yield f"the price for {name!r} fits no model. Prices go by the pool's names."
    if limits and not gateway.providers("authenticate"):
        yield "no plugin authenticates, so all callers share the account 'anonymous'."


def _has_price(pricing: Pricing, pool: Pool, model: str, backend: str) -> bool:
    return any(pricing.rate(*pool.names(model), backend=backend, unit=unit) for unit in UNITS)


def _unmatched(globs: Iterable[str], names: Collection[str]) -> list[str]:
    return [glob for glob in globs if not matches(glob, *names)]
