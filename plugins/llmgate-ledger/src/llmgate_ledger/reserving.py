"""Sets money aside for calls, and frees what a dead worker had set aside."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from msgspec import Struct
from sqlalchemy import Connection, select, text

from llmgate_ledger import accounts, posting
from llmgate_ledger.accounts import Limit
from llmgate_ledger.tables import reservations, workers
from llmgate_ledger.tariff import MILLION, Terms

_RESERVE = text(
    "INSERT INTO ledger_reservations (id, caller, worker, month, amount) "
    "VALUES (:id, :caller, :worker, :month, :amount) ON CONFLICT (id) DO UPDATE SET amount = excluded.amount"
)
_BEAT = text(
    "INSERT INTO ledger_workers (id, beats) VALUES (:id, 1) "
    "ON CONFLICT (id) DO UPDATE SET beats = ledger_workers.beats + 1"
)


class Need(Struct, frozen=True):
    """What a call asks for: its prompt, and from `fewest` to `most` tokens in each answer."""

    id: str
    caller: str
    terms: Terms
    month: str
    prompt: int
    each_token: int
    """Both are tokens times a rate, so a million times the money."""
    fewest: int
    most: int
    patient: bool = False
    """It would rather wait for other calls to end than have less because of them."""
    in_parts: bool = False
    """Its other ballots may run on while one is refused."""

    def cost(self, tokens: int) -> int:
        return -(-(self.prompt + tokens * self.each_token) // MILLION)

    def tokens_for(self, amount: int) -> int | None:
        if self.cost(self.fewest) > amount:
            return None
        return self.most if self.cost(self.most) <= amount else (amount * MILLION - self.prompt) // self.each_token


class Grant(Struct, frozen=True):
    tokens: int | None
    """For each answer. None is a refusal."""
    tightest: Limit
    """As it stood without this call."""


def reserve(connection: Connection, worker: str, needs: Sequence[Need]) -> list[Grant]:
    """A call that asks again keeps the larger of its two reservations. One that must wait as a whole keeps none."""
    locked = accounts.lock(connection, {need.caller for need in needs}, {need.month for need in needs})
    # A call that gave up waiting may be settled already, and then nothing would ever release it.
    over = posting.posted(connection, {need.id for need in needs})
    grants, rows = [], []
    for need in needs:
        account = locked[need.caller]
        amount = account.release(need.id)
        tightest = min(account.limits(need.terms, need.month), key=lambda limit: limit.free)
        tokens = need.tokens_for(tightest.free)
        waits = need.patient and tokens != need.tokens_for(tightest.funds)
        grants.append(grant := Grant(None if waits else tokens, tightest))
        if waits and amount and not need.in_parts:  # Or two calls could wait for each other.
            connection.execute(reservations.delete().where(reservations.c.id == need.id))
            amount = 0
        elif grant.tokens is not None and need.id not in over:
            amount = max(amount, need.cost(grant.tokens))
            rows.append({"id": need.id, "caller": need.caller, "worker": worker, "month": need.month, "amount": amount})
        account.hold(need.id, need.month, amount)
    if rows:
        connection.execute(_RESERVE, rows)
    return grants


def dismiss(connection: Connection, gone: Collection[str]) -> int:
    """Returns how many reservations came free."""
    connection.execute(workers.delete().where(workers.c.id.in_(gone)))
    return connection.execute(reservations.delete().where(reservations.c.worker.in_(gone))).rowcount


class Pulse:
    """Shows that this worker lives, and finds those that have stopped doing so.

    It counts its own beats, not seconds. So clocks need not agree, and an outage of the database ages nobody.
    """

    def __init__(self, worker: str, patience: int) -> None:
        self._worker = worker
        self._patience = patience
        self._stuck: dict[tuple[str, int], int] = {}
        """For how many of our beats each worker has been at its count."""

    def beat(self, connection: Connection) -> list[str]:
        """Returns the workers that are gone."""
        connection.execute(_BEAT, {"id": self._worker})
        beats = dict.fromkeys(connection.scalars(select(reservations.c.worker).distinct()), 0)
        beats |= {row.id: row.beats for row in connection.execute(select(workers))}
        self._stuck = {seen: self._stuck.get(seen, 0) + 1 for seen in beats.items()}
        return [worker for (worker, _), count in self._stuck.items() if count > self._patience]
