"""Money is a whole number of billionths of the currency, so that sums are exact in Python and in SQL."""

import math
import re
from collections.abc import Sequence
from decimal import ROUND_DOWN, Context, Decimal
from fractions import Fraction
from typing import TypeAlias

from llmgate import invalid

Amount: TypeAlias = int | float | Decimal
"""As the configuration gives it."""

PLACES = 9
ONE = 1_000_000_000
LARGEST = 1_000_000_000 * ONE
LARGEST_TOTAL = 9 * LARGEST
"""What an account can count to in 64 bits."""

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,4})?")
_STEP = Decimal(f"1e-{PLACES}")
_CONTEXT = Context(prec=40)  # The host may have changed the thread's own.


def parse(value: object, field: str, *, largest: int = LARGEST, may_be_zero: bool = False) -> int:
    """Raises a `GatewayError` that names the field."""
    # A float's `str` is the shortest decimal that gives it back, which is what was written: 0.1, not 0.1000000000055.
    text = str(value).strip() if isinstance(value, int | float | Decimal | str) else ""
    if not _NUMBER.fullmatch(text):
        raise invalid(f"`{field}` must be a number, such as 12.50.", field)
    number = Decimal(text)
    if number < 0 or (number == 0 and not may_be_zero):
        raise invalid(f"`{field}` must be {'0 or more' if may_be_zero else 'above 0'}.", field)
    if number > Decimal(show(largest)):
        raise invalid(f"`{field}` must be at most {show(largest)}.", field)
    if (rounded := number.quantize(_STEP, context=_CONTEXT)) != number:
        raise invalid(f"`{field}` must have at most {PLACES} decimal places.", field)
    return int(rounded.scaleb(PLACES, _CONTEXT))


def at_most(number: Decimal) -> int:
    """The largest amount that is no more than this number."""
    rounded = min(number, Decimal(LARGEST // ONE)).quantize(_STEP, ROUND_DOWN, _CONTEXT)
    return int(rounded.scaleb(PLACES, _CONTEXT))


def show(amount: int) -> str:
    """With every digit that counts, at least two places, and never an exponent."""
    whole, part = divmod(abs(amount), ONE)
    places = f"{part:0{PLACES}}".rstrip("0")
    return f"{'-' if amount < 0 else ''}{whole}.{places:0<2}"


def split(total: int, weights: Sequence[float]) -> list[int]:
    """Parts in proportion that add up to `total`. What rounding leaves over goes to those that lost most by it."""
    if len(weights) == 1:
        return [total]
    exact = [Fraction(str(weight)) if 0 < weight < math.inf else Fraction(0) for weight in weights]
    if not any(exact):
        exact = [Fraction(1)] * len(weights)
    whole = sum(exact)
    due = [total * weight / whole for weight in exact]
    parts = [math.floor(part) for part in due]
    for index in sorted(range(len(parts)), key=lambda index: parts[index] - due[index])[: total - sum(parts)]:
        parts[index] += 1
    return parts
