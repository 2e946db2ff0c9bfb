"""The transactions that reserve funds for calls, and that free a dead worker's reservations."""

from collections.abc import Collection, Sequence

from msgspec import Struct
from sqlalchemy import Connection, select, text

from llmgate_ledger import accounts, posting
from llmgate_ledger.accounts import Limit
from llmgate_ledger.pricing import Policy
from llmgate_ledger.rates import MILLION
from llmgate_ledger.tables import reservations, workers

_RESERVE = text(
    "INSERT INTO ledger_reservations (id, caller, team, worker, month, amount) "
    "VALUES (:id, :caller, :team, :worker, :month, :amount) ON CONFLICT (id) DO UPDATE SET amount = excluded.amount"
)
_RENEW = text(
    "INSERT INTO ledger_workers (id, beats) VALUES (:id, 1) "
    "ON CONFLICT (id) DO UPDATE SET beats = ledger_workers.beats + 1"
)


class FundsRequest(Struct, frozen=True):
    """What a call asks for: its prompt, and from `min_tokens` to `max_tokens` in each answer."""

    id: str
    caller: str
    policy: Policy
    month: str
    prompt: int
    per_token: int
    """Both are tokens times a rate, so a million times the money."""
    min_tokens: int
    max_tokens: int
    can_wait: bool = False
    """It would rather wait for other calls to end than have less because of them."""
    has_other_ballots: bool = False
    """Its other ballots may run on while one is refused."""

    def cost(self, tokens: int) -> int:
        return -(-(self.prompt + tokens * self.per_token) // MILLION)

    def tokens_for(self, amount: int) -> int | None:
        if self.cost(self.min_tokens) > amount:
            return None
        if self.cost(self.max_tokens) <= amount:
            return self.max_tokens
        return self.affordable(amount)

    def affordable(self, amount: int) -> int:
        """The tokens in each answer that this amount pays for, after the prompt."""
        return (amount * MILLION - self.prompt) // self.per_token


class Grant(Struct, frozen=True):
    tokens: int | None
    """For each answer. None is a refusal."""
    tightest: Limit
    """As it stood without this call."""


def reserve(connection: Connection, worker: str, requests: Sequence[FundsRequest]) -> list[Grant]:
    """A call that asks again keeps the larger of its two reservations. One that must wait as a whole keeps none."""
    months, teams = {request.month for request in requests}, {request.policy.team for request in requests}
    locked = accounts.lock(connection, {request.caller for request in requests}, months, teams)
    # A call that gave up waiting may have its entry already, and then nothing would ever release it.
    ended = posting.posted(connection, {request.id for request in requests})
    grants, rows = [], []
    for request in requests:
        payer = locked.payer(request.caller, request.policy.team)
        amount = payer.release(request.id)
        tightest = min(payer.limits(request.policy, request.month), key=lambda limit: limit.free)
        tokens = request.tokens_for(tightest.free)
        waits = request.can_wait and tokens != request.tokens_for(tightest.funds)
        grants.append(grant := Grant(None if waits else tokens, tightest))
        if waits and amount and not request.has_other_ballots:  # Or two calls could wait for each other.
            connection.execute(reservations.delete().where(reservations.c.id == request.id))
            amount = 0
        elif grant.tokens is not None and request.id not in ended:
            amount = max(amount, request.cost(grant.tokens))
            row = {"id": request.id, "caller": request.caller, "worker": worker, "month": request.month}
            rows.append(row | {"team": request.policy.team, "amount": amount})
        payer.hold(request.id, request.month, amount)
    if rows:
        connection.execute(_RESERVE, rows)
    return grants


def any_reserved(connection: Connection) -> bool:
    return connection.scalar(select(reservations.c.id).limit(1)) is not None


def remove_workers(connection: Connection, dead: Collection[str]) -> int:
    """Returns how many reservations came free."""
    connection.execute(workers.delete().where(workers.c.id.in_(dead)))
    return connection.execute(reservations.delete().where(reservations.c.worker.in_(dead))).rowcount


class Lease:
    """Shows that this worker is alive, and finds the workers that have died.

    It counts its own renewals, not seconds. So clocks need not agree, and a database outage expires no lease.
    """

    def __init__(self, worker: str, max_missed: int) -> None:
        self._worker = worker
        self._max_missed = max_missed
        self._missed: dict[tuple[str, int], int] = {}
        """For how many of our renewals each worker's counter has not changed."""

    def renew(self, connection: Connection) -> list[str]:
        """Returns the workers whose leases have expired."""
        connection.execute(_RENEW, {"id": self._worker})
        counters = dict.fromkeys(connection.scalars(select(reservations.c.worker).distinct()), 0)
        counters |= {row.id: row.beats for row in connection.execute(select(workers))}
        self._missed = {seen: self._missed.get(seen, 0) + 1 for seen in counters.items()}
        return [worker for (worker, _), count in self._missed.items() if count > self._max_missed]
