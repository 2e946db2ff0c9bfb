"""A caller's own funds and this month's usage, in the form of the `account` hook."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Connection

from llmgate import Caller
from llmgate_ledger import reports, wallets
from llmgate_ledger.entries import month_of
from llmgate_ledger.formats import UNPRICED
from llmgate_ledger.names import storable
from llmgate_ledger.pricing import Policies

_MOST_MODELS = 50


def describe(connection: Connection, policies: Policies, caller: Caller, currency: str) -> dict[str, list[Any]]:
    [wallet] = wallets.wallets(connection, policies, {storable(caller.name): caller})
    query = reports.ReportQuery.parse({"by": "model", "caller": caller.name, "month": month_of(time.time())})
    # A name that no backend has gets a row too, and a client can make up any number of those.
    rows = sorted(reports.usage(connection, query).rows, key=lambda row: -row[2] - row[4])[:_MOST_MODELS]
    usage = [
        {"period": "this month", "model": model, "calls": calls, "prompt_tokens": prompt, "completion_tokens": output}
        | {"cost": None if cost == UNPRICED else cost, "currency": currency}
        for model, calls, prompt, _, output, cost, _ in rows
    ]
    return {"allowances": [allowance | {"currency": currency} for allowance in _allowances(wallet)], "usage": usage}


def _allowances(wallet: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if wallet["prepaid"]:
        funds = {"limit": None, "used": wallet["spent"], "left": wallet["balance"]}
        yield {"name": "prepaid balance", "team": None, "resets": None} | funds
    first = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    resets = (first + timedelta(days=31)).replace(day=1).timestamp()
    for team, budget, prefix in ((None, "monthly_budget", ""), (wallet["team"], "team_budget", "team_")):
        if wallet[budget] is not None:
            funds = {"limit": wallet[budget], "used": wallet[f"{prefix}spent_this_month"]}
            yield {
                "name": "monthly budget",
                "team": team,
                "resets": resets,
                "left": wallet[f"{prefix}budget_left"],
            } | funds
