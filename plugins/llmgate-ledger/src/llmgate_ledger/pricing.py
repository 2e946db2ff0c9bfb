"""What the operator has set: each model's price, and each caller's spending policy."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import chain

from msgspec import Struct

from llmgate import Backend, Usage
from llmgate_ledger import money
from llmgate_ledger.money import Amount

MILLION = 1_000_000


class Price(Struct, frozen=True, kw_only=True):
    """For a million tokens."""

    input: Amount
    output: Amount
    cached_input: Amount | None = None


class CallerOptions(Struct, frozen=True, kw_only=True):
    """One caller's overrides of the default policy."""

    prepaid: bool | None = None
    monthly_budget: Amount | None = None
    unlimited: bool = False


class Rate(Struct, frozen=True):
    """A `Price` in billionths."""

    input: int
    cached_input: int
    output: int

    def cost(self, usage: Usage) -> int:
        """Rounded up, which a price of up to three places never needs."""
        computed = usage.prompt_tokens - usage.cached_tokens
        exact = computed * self.input + usage.cached_tokens * self.cached_input + usage.completion_tokens * self.output
        return -(-exact // MILLION)


class Policy(Struct, frozen=True, array_like=True):
    prepaid: bool = False
    monthly_budget: int | None = None

    @property
    def limited(self) -> bool:
        return self.prepaid or self.monthly_budget is not None


class Pricing:
    def __init__(
        self, currency: str, prices: Mapping[str, Price], default: CallerOptions, callers: Mapping[str, CallerOptions]
    ) -> None:
        self.currency = currency
        self._rates = {model: _rate(price, f"prices.{model}") for model, price in prices.items()}
        self._default = _policy(default, Policy(), "")
        self.callers = {name: _policy(own, self._default, f"callers.{name}.") for name, own in callers.items()}
        self.limits_anyone = any(policy.limited for policy in (self._default, *self.callers.values()))

    def rate(self, *names: str) -> Rate | None:
        """The model's own, under any of its names, or else that of the first glob that fits one."""
        own = (self._rates[name] for name in names if name in self._rates)
        fitting = (rate for glob, rate in self._rates.items() if any(fnmatchcase(name, glob) for name in names))
        return next(chain(own, fitting), None)

    def unused(self, names: Collection[str]) -> list[str]:
        return [glob for glob in self._rates if not any(name == glob or fnmatchcase(name, glob) for name in names)]

    def policy(self, caller: str) -> Policy:
        return self.callers.get(caller, self._default)

    def show(self, amount: int) -> str:
        return f"{money.show(amount)} {self.currency}"


def only_model(backends: Iterable[Backend]) -> str:
    """What a call that names no model gets from these backends, if there can be no doubt."""
    models = {model for backend in backends for model in backend.models}
    return models.pop() if len(models) == 1 else ""


def _rate(price: Price, where: str) -> Rate:
    cached = price.input if price.cached_input is None else price.cached_input
    return Rate(
        input=money.parse(price.input, f"{where}.input", may_be_zero=True),
        cached_input=money.parse(cached, f"{where}.cached_input", may_be_zero=True),
        output=money.parse(price.output, f"{where}.output", may_be_zero=True),
    )


def _policy(own: CallerOptions, default: Policy, where: str) -> Policy:
    default = Policy() if own.unlimited else default
    budget = default.monthly_budget
    if own.monthly_budget is not None:
        budget = money.parse(own.monthly_budget, f"{where}monthly_budget", may_be_zero=True)
    return Policy(default.prepaid if own.prepaid is None else own.prepaid, budget)
