"""What the operator has set: the prices, and each caller's spending policy."""

from collections.abc import Iterable, Mapping
from itertools import chain

from msgspec import Struct

from llmgate import Backend, Caller, Pool, matching
from llmgate_ledger import money
from llmgate_ledger.money import Amount
from llmgate_ledger.names import storable
from llmgate_ledger.rates import Price, Rate, Unit, highest, rates_of


class BackendOptions(Struct, frozen=True, kw_only=True):
    prices: dict[str, Price] = {}


class CallerOptions(Struct, frozen=True, kw_only=True):
    """One caller's overrides of the default policy."""

    prepaid: bool | None = None
    monthly_budget: Amount | None = None
    unlimited: bool = False


class TeamOptions(Struct, frozen=True, kw_only=True):
    monthly_budget: Amount | None = None


class Policy(Struct, frozen=True, array_like=True):
    prepaid: bool = False
    monthly_budget: int | None = None
    team: str = ""
    team_budget: int | None = None
    given_budget: int | None = None
    """The authenticator's, which `monthly_budget` already takes into account."""

    @property
    def limited(self) -> bool:
        return self.prepaid or self.monthly_budget is not None or self.team_budget is not None


class Pricing:
    def __init__(self, currency: str, prices: Mapping[str, Price], backends: Mapping[str, BackendOptions]) -> None:
        self.currency = currency
        self.models = _rates(prices, "prices")
        self.backends = {name: _rates(own.prices, f"backends.{name}.prices") for name, own in backends.items()}

    def rate(self, *names: str, backend: str | None = None, unit: Unit = "") -> Rate | None:
        """For the model of these names. A backend's own price wins."""
        tables = chain(() if backend is None else matching(self.backends, backend), [self.models])
        return next((rates[unit] for table in tables for rates in matching(table, *names) if unit in rates), None)

    def highest_rate(self, pool: Pool, model: str, unit: Unit = "") -> Rate | None:
        """It covers every backend that has the model and a price for it."""
        names = pool.names(model)
        if self.backends and (serving := [backend.name for backend in pool if backend.serves(model)]):
            return highest(self.rate(*names, backend=name, unit=unit) for name in serving)
        return self.rate(*names, unit=unit)

    def show(self, amount: int) -> str:
        return f"{money.show(amount)} {self.currency}"


class Policies:
    def __init__(
        self, default: CallerOptions, callers: Mapping[str, CallerOptions], teams: Mapping[str, TeamOptions]
    ) -> None:
        self._prepaid, self._budget = bool(default.prepaid), _budget(default, "")
        self.callers = {name: (own, _budget(own, f"callers.{name}.")) for name, own in callers.items()}
        self.teams = {name: _budget(own, f"teams.{name}.") for name, own in teams.items()}
        budgets = self._budget, *self.teams.values(), *(budget for _, budget in self.callers.values())
        prepaid = self._prepaid or any(own.prepaid for own in callers.values())
        self.limit_anyone = prepaid or any(budget is not None for budget in budgets)
        """By the options alone. An authenticator may limit others."""

    def of(self, caller: Caller) -> Policy:
        given = None if caller.monthly_budget is None else money.at_most(caller.monthly_budget)
        return self.of_name(caller.name, caller.team or "", given)

    def of_name(self, name: str, team: str, given_budget: int | None) -> Policy:
        own, listed_budget = next(matching(self.callers, name), _UNLISTED)
        prepaid, inherited = (False, None) if own.unlimited else (self._prepaid, self._budget)
        return Policy(
            prepaid if own.prepaid is None else own.prepaid,
            min((budget for budget in (listed_budget, given_budget) if budget is not None), default=inherited),
            storable(team),
            next(matching(self.teams, team), None) if team else None,
            given_budget,
        )


_UNLISTED = CallerOptions(), None


def only_model(backends: Iterable[Backend]) -> str:
    """What a call that names no model gets from these backends, if there can be no doubt."""
    models = {model for backend in backends for model in backend.models}
    return models.pop() if len(models) == 1 else ""


def _rates(prices: Mapping[str, Price], where: str) -> dict[str, dict[Unit, Rate]]:
    return {
        model: rates_of(price, f"{where}.{model}", for_one_model=set(model).isdisjoint("*?["))
        for model, price in prices.items()
    }


def _budget(options: CallerOptions | TeamOptions, where: str) -> int | None:
    if options.monthly_budget is None:
        return None
    return money.parse(options.monthly_budget, f"{where}monthly_budget", may_be_zero=True)
