"""A price as the operator writes it, and the rate that it gives one kind of call."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from msgspec import Struct, structs

from llmgate import Usage, invalid
from llmgate_ledger import money
from llmgate_ledger.money import Amount

MILLION = 1_000_000

Unit: TypeAlias = Literal["", "image", "second", "character"]
"""What a call is counted in besides tokens. It is empty for a call that has only tokens."""
UNITS: tuple[Unit, ...] = ("", "image", "second", "character")


class Price(Struct, frozen=True, kw_only=True):
    """For a million tokens or characters, and for each image or second."""

    input: Amount | None = None
    output: Amount | None = None
    cached_input: Amount | None = None
    image: Amount | None = None
    second: Amount | None = None
    character: Amount | None = None


class Rate(Struct, frozen=True):
    """In billionths, for a million of each."""

    input: int
    cached_input: int
    output: int
    unit: int = 0

    def cost(self, usage: Usage, quantity: int = 0) -> int:
        """Rounded up, which a price of up to three places never needs."""
        computed = usage.prompt_tokens - usage.cached_tokens
        exact = computed * self.input + usage.cached_tokens * self.cached_input + usage.completion_tokens * self.output
        return -(-(exact + quantity * self.unit) // MILLION)


def highest(rates: Iterable[Rate | None]) -> Rate | None:
    """A rate that is no lower than any of these, in any part."""
    parts = [structs.astuple(rate) for rate in rates if rate]
    return Rate(*map(max, zip(*parts, strict=True))) if parts else None


def rates_of(price: Price, where: str, *, for_one_model: bool) -> dict[Unit, Rate]:
    """For each kind of call that the price covers.

    A price for images alone must not make a chat free, nor a glob's price for tokens make images almost free.
    """
    given = {
        name: money.parse(value, f"{where}.{name}", may_be_zero=True)
        for name, value in structs.asdict(price).items()
        if value is not None
    }
    tokens = Rate(given.get("input", 0), given.get("cached_input", given.get("input", 0)), given.get("output", 0))
    rates = (
        dict.fromkeys(UNITS if for_one_model else UNITS[:1], tokens) if "input" in given and "output" in given else {}
    )
    for unit in UNITS:
        if unit in given:
            rates[unit] = structs.replace(tokens, unit=given[unit] * (1 if unit == "character" else MILLION))
    if not rates:
        raise invalid(f"`{where}` needs both `input` and `output`, or one of `image`, `second` and `character`.")
    return rates
