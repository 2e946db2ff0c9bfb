import decimal
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llmgate_ledger import Ledger, money
from llmgate_ledger.names import storable

from llmgate import Usage


@pytest.mark.parametrize(
    ("given", "shown"),
    [(0.1, "0.10"), (12, "12.00"), (" 7.5 ", "7.50"), (1e-9, "0.000000001"), (Decimal("1.2500000000"), "1.25")],
)
def test_an_amount_is_what_was_written(given, shown):
    with decimal.localcontext(prec=2):
        assert money.show(money.parse(given, "amount")) == shown


@given(st.integers(1, money.LARGEST))
def test_what_is_shown_reads_back_exactly(amount):
    assert money.parse(money.show(amount), "amount") == amount
    assert money.show(-amount) == f"-{money.show(amount)}"


@given(st.integers(0, money.LARGEST), st.lists(st.floats(1e-300, 1e300), min_size=1, max_size=12))
def test_a_split_adds_up_and_is_fair_to_within_one(total, weights):
    parts, exact = money.split(total, weights), [Fraction(str(weight)) for weight in weights]
    assert sum(parts) == total
    for part, weight in zip(parts, exact, strict=True):
        assert abs(part - total * weight / sum(exact)) < 1


def test_a_models_own_price_beats_a_glob_and_cached_input_defaults_to_input():
    prices = {"q*": {"input": 9, "output": 9}, "qwen3": {"input": 0.1, "output": 0.4}}
    pricing = Ledger(prices=prices).pricing
    assert money.show(pricing.rate("qwen3").cost(Usage(3, 1, cached_tokens=2))) == "0.0000007"
    assert money.show(pricing.rate("qwq").cost(Usage(1_000_000))) == "9.00"
    assert pricing.rate("llama") is None


def test_the_smallest_price_is_rounded_up_and_not_to_nothing():
    assert Ledger(prices={"m": {"input": 1e-9, "output": 0}}).pricing.rate("m").cost(Usage(1)) == 1


@given(st.text(st.characters(), max_size=20), st.sampled_from([1, 100]))
def test_any_name_becomes_storable_and_stays_distinct(name, times):
    stored = storable(name * times)
    assert len(stored.encode()) <= 1600 and not set(stored) & set("\0\x1b\r\n")
    assert stored != storable(name * times + "\0")
