"""The wallet, estimates, usage, and the admin's side of top-ups, refunds and debits."""

import re
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any

from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from llmgate import Endpoint, GatewayError, Usage, invalid, read_json
from llmgate_ledger import adjustments, money, reports, top_ups, wallets
from llmgate_ledger.formats import FORMATS, Table
from llmgate_ledger.names import storable
from llmgate_ledger.pricing import Policies, Pricing
from llmgate_ledger.reservation import MOST_TOKENS
from llmgate_ledger.service import Service

_USAGE_PARAMETERS = ("by", "since", "until", "month", "tag", "format", *reports.FILTERS)
_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


class Routes:
    def __init__(
        self,
        pricing: Pricing,
        policies: Policies,
        service: Callable[[], Service],
        instructions: str,
        largest_top_up: int,
    ) -> None:
        self._pricing = pricing
        self._policies = policies
        self._service = service
        self._instructions = instructions
        self._largest_top_up = largest_top_up

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint(Route("/v1/wallet/balance", self._balance)),
            Endpoint(Route("/v1/wallet/top_up", self._request_top_up, methods=["POST"])),
            Endpoint(Route("/v1/wallet/top_up/{reference}", self._own_top_up)),
            Endpoint(Route("/v1/estimate_cost", self._estimate)),
            Endpoint(Route("/v1/usage", self._usage)),
            Endpoint(Route("/admin/top_ups", self._pending), "admins"),
            Endpoint(Route("/admin/top_ups/{reference}/confirm", self._close_top_up, methods=["POST"]), "admins"),
            Endpoint(Route("/admin/top_ups/{reference}", self._close_top_up, methods=["DELETE"]), "admins"),
            Endpoint(Route("/admin/refunds", self._refund, methods=["POST"]), "admins"),
            Endpoint(Route("/admin/debits", self._debit, methods=["POST"]), "admins"),
            Endpoint(Route("/admin/adjustments", self._adjustments), "admins"),
        ]

    async def _balance(self, request: Request) -> Response:
        name = _target_caller(request) or request.user.name
        caller = request.user if name == request.user.name else await request.app.callers(name)
        asked = {storable(name): caller}
        [wallet] = await self._service().read(lambda connection: wallets.wallets(connection, self._policies, asked))
        return JSONResponse(wallet | {"currency": self._pricing.currency}, headers=_PRIVATE)

    async def _estimate(self, request: Request) -> Response:
        if not (model := request.query_params.get("model")):
            raise invalid("`model` must name a model.", "model")
        tokens = _count(request, "tokens")
        input_tokens = _count(request, "input_tokens") if "input_tokens" in request.query_params else 0
        if not request.user.may_use(model):
            message = f"This caller may not use the model {model[:200]!r}."
            raise GatewayError(403, message, code="model_not_allowed", param="model")
        # The caller's name for a model need not be the pool's, which is the one with the price.
        listed = {entry["id"]: entry["model"] for entry in await request.app.models(request.state.call)}
        if (rate := self._pricing.highest_rate(request.app.pool, listed.get(model, model))) is None:
            raise GatewayError(404, f"The model {model[:200]!r} has no price.", code="no_price", param="model")
        cost = money.show(rate.cost(Usage(input_tokens, tokens)))
        return JSONResponse({"model": model, "tokens": tokens, "cost": cost, "currency": self._pricing.currency})

    async def _request_top_up(self, request: Request) -> Response:
        fields, currency = await _read_with_amount(request), self._pricing.currency
        amount = money.parse(fields.get("amount"), "amount", largest=self._largest_top_up)
        if fields.get("currency") not in (None, currency, currency.lower()):
            raise invalid(f"`currency` must be {currency}.", "currency")
        caller = storable(request.user.name)
        top_up = await self._service().write(lambda connection: top_ups.request(connection, caller, amount))
        return JSONResponse(self._with_instructions(top_up), 201, _PRIVATE)

    async def _own_top_up(self, request: Request) -> Response:
        reference = request.path_params["reference"]
        caller = None if request.user.admin else storable(request.user.name)
        top_up = await self._service().read(lambda connection: top_ups.find(connection, reference, caller))
        return JSONResponse(self._with_instructions(top_up), headers=_PRIVATE)

    async def _pending(self, request: Request) -> Response:
        pending = await self._service().read(top_ups.pending)
        return JSONResponse({"data": [top_up.describe(self._pricing.currency) for top_up in pending]}, headers=_PRIVATE)

    async def _close_top_up(self, request: Request) -> Response:
        close = top_ups.confirm if request.method == "POST" else top_ups.cancel
        reference, admin = request.path_params["reference"], storable(request.user.name)
        top_up = await self._service().write(lambda connection: close(connection, reference, admin))
        return JSONResponse(top_up.describe(self._pricing.currency))

    async def _refund(self, request: Request) -> Response:
        return await self._adjust(request, "refund")

    async def _debit(self, request: Request) -> Response:
        return await self._adjust(request, "debit")

    async def _adjust(self, request: Request, kind: adjustments.Kind) -> Response:
        asked = adjustments.Adjustment.parse(kind, await _read_with_amount(request))
        listed = await request.app.callers(asked.caller) if asked.caller else []
        make = partial(adjustments.make, asked=asked, admin=storable(request.user.name), listed=listed)
        await self._service().read(lambda connection: None)  # The call may still be in the spool.
        entry, is_new = await self._service().write(make)
        return JSONResponse(entry | {"currency": self._pricing.currency}, 201 if is_new else 200, _PRIVATE)

    async def _adjustments(self, request: Request) -> Response:
        caller = _parameters(request, ("caller", "format")).get("caller")
        return await self._download(request, lambda connection: adjustments.listing(connection, caller))

    async def _usage(self, request: Request) -> Response:
        given = _parameters(request, _USAGE_PARAMETERS) | {"caller": _target_caller(request)}
        report = reports.ReportQuery.parse(given, request.query_params.getlist("tag"))
        if not request.user.admin and {"owner", "member"} & {*report.by, *report.filters}:
            raise GatewayError(403, "Only an admin may see owners and members.", code="admin_only")
        return await self._download(request, lambda connection: reports.usage(connection, report))

    async def _download(self, request: Request, table: Callable[[Connection], Table]) -> Response:
        if (form := FORMATS.get(request.query_params.get("format", "json"))) is None:
            raise invalid(f"`format` must be one of {', '.join(FORMATS)}.", "format")

        def write(connection: Connection) -> IO[str]:
            # Through a file, so that a slow client holds no connection, and a failure still has its status.
            file = tempfile.TemporaryFile("w+", encoding="utf-8", newline="")  # noqa: SIM115 (`_Download` closes it)
            try:
                form.write(table(connection), self._pricing.currency, file)
                file.seek(0)
            except BaseException:
                file.close()
                raise
            return file

        return _Download(await self._service().report(write), form.media_type)

    def _with_instructions(self, top_up: top_ups.TopUp) -> dict[str, Any]:
        fields = top_up.describe(self._pricing.currency)
        text = re.sub(r"\{(reference|amount|currency)\}", lambda found: fields[found[1]], self._instructions)
        return fields | {"instructions": text if top_up.status == "pending" else None}


class _Download(StreamingResponse):
    """Closes its file even if the client leaves."""

    def __init__(self, file: IO[str], media_type: str) -> None:
        super().__init__(iter(lambda: file.read(1 << 16), ""), headers=_PRIVATE, media_type=media_type)
        self._file = file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await super().__call__(scope, receive, send)


async def _read_with_amount(request: Request) -> dict[str, Any]:
    """Some bad amounts, such as NaN or one of 5,000 digits, already fail as JSON."""
    wanted = "It must be an object with an ordinary number as its `amount`."
    try:
        return await read_json(request)
    except GatewayError as error:
        raise GatewayError(error.status, f"{error.message} {wanted}", code=error.code, param="amount") from None


def _parameters(request: Request, known: Sequence[str]) -> dict[str, str]:
    if unknown := next((name for name in request.query_params if name not in known), None):
        raise invalid(f"{unknown[:40]!r} is not one of {', '.join(known)}.", unknown[:40])
    return dict(request.query_params)


def _target_caller(request: Request) -> str | None:
    """The caller that is asked about. None, which only an admin gets, is no one in particular."""
    asked: str | None = request.query_params.get("caller")
    if request.user.admin:
        return asked
    if asked not in (None, request.user.name):
        raise GatewayError(403, "Only an admin may ask about another caller.", code="admin_only", param="caller")
    return str(request.user.name)


def _count(request: Request, field: str) -> int:
    text = request.query_params.get(field, "")
    if not re.fullmatch(r"[0-9]{1,10}", text) or not 0 < int(text) <= MOST_TOKENS:
        raise invalid(f"`{field}` must be a whole number from 1 to {MOST_TOKENS}.", field)
    return int(text)
