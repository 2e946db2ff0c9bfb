"""The admin API, and the routes for personal keys."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from llmgate import Caller, Endpoint, GatewayError, invalid, read_json
from llmgate_keys import forms, personal, reading, writing
from llmgate_keys.records import Actor, Change, Key
from llmgate_keys.service import Service
from llmgate_keys.tables import changes, keys

USED_PERSONAL_KEY = "keys.personal"
"""A key of `call.shared`."""
_LARGEST_PAGE = 1000
Handler = Callable[[Request], Awaitable[Response]]


class Routes:
    def __init__(self, service: Callable[[], Service], personal_keys: int, personal_lifetime: float) -> None:
        self._service = service
        self._personal_keys = personal_keys
        self._personal_lifetime = personal_lifetime

    def endpoints(self) -> list[Endpoint]:
        admins: list[tuple[str, str, Handler]] = [
            ("POST", "/admin/keys", self._create),
            ("GET", "/admin/keys", self._list),
            ("DELETE", "/admin/keys", self._revoke_all),
            ("GET", "/admin/keys/{id}", self._get),
            ("DELETE", "/admin/keys/{id}", self._revoke),
            ("POST", "/admin/keys/{id}/rotate", self._rotate),
            ("POST", "/admin/keys/{id}/expire", self._expire),
            ("GET", "/admin/key_changes", self._changes),
        ]
        people: list[tuple[str, str, Handler]] = [
            ("POST", "/v1/keys", self._create_own),
            ("GET", "/v1/keys", self._list_own),
            ("DELETE", "/v1/keys/{id}", self._revoke_own),
        ]
        return [
            *(Endpoint(Route(path, handler, methods=[method]), "admins") for method, path, handler in admins),
            *(Endpoint(Route(path, handler, methods=[method]), "callers") for method, path, handler in people),
        ]

    async def _create(self, request: Request) -> Response:
        _refuse_personal_key(request)
        grant = forms.parse(await _fields(request), forms.NewKey).grant()
        forms.check_grant(grant, enforces_budgets=request.app.enforces_budgets)
        return _issued(*await self._service().write(lambda db: writing.create(db, _actor(request), grant)))

    async def _list(self, request: Request) -> Response:
        return await self._page_of_keys(request, *_filters(request, keys, ["name", "team"], "all", "limit", "after"))

    async def _get(self, request: Request) -> Response:
        key = await self._service().read(lambda db: reading.get_key(db, request.path_params["id"]))
        return JSONResponse(key.shown())

    async def _rotate(self, request: Request) -> Response:
        _refuse_personal_key(request)
        overlap = forms.seconds(forms.parse(await _fields(request), forms.Rotation).overlap, "overlap")
        key_id = request.path_params["id"]
        return _issued(*await self._service().write(lambda db: writing.rotate(db, _actor(request), key_id, overlap)))

    async def _expire(self, request: Request) -> Response:
        _refuse_personal_key(request)
        if not (expiry := forms.parse(await _fields(request), forms.Expiry)).stated:
            raise invalid("Give expires_in or expires_at. An expires_at of null means never.", "expires_in")
        key_id, moment = request.path_params["id"], expiry.moment()
        key = await self._service().write(lambda db: writing.expire(db, _actor(request), key_id, moment))
        return JSONResponse(key.shown())

    async def _revoke(self, request: Request) -> Response:
        return await self._revoke_if(request)

    async def _revoke_all(self, request: Request) -> Response:
        if [name for name, _ in request.query_params.multi_items()] != ["name"]:
            raise invalid("Say whose keys to revoke with ?name=, and give no other parameter.", "name")
        name = forms.text(request.query_params["name"], "name")
        revoked = await self._service().write(lambda db: writing.revoke_all(db, _actor(request), name))
        return _page(revoked, len(revoked))

    async def _changes(self, request: Request) -> Response:
        conditions = _filters(request, changes, ["name", "key_id"], "limit", "after")
        limit = _number(request, "limit", _LARGEST_PAGE) or 100
        if after := _number(request, "after", 10**15):
            conditions.append(changes.c.number < after)
        return _page(
            await self._service().read(lambda db: reading.find_changes(db, *conditions, limit=limit + 1)), limit
        )

    async def _create_own(self, request: Request) -> Response:
        person = _person(request)
        if not self._personal_keys:
            raise GatewayError(403, "This gateway issues no personal keys.", code="personal_keys_off")
        asked = forms.parse(await _fields(request), forms.NewPersonalKey)
        grant = personal.grant_for(person, asked, request.app.teams, self._personal_lifetime)
        forms.check_grant(grant, enforces_budgets=request.app.enforces_budgets)
        actor, most = _actor(request), self._personal_keys
        return _issued(*await self._service().write(lambda db: writing.create_personal(db, actor, grant, most)))

    async def _list_own(self, request: Request) -> Response:
        own = reading.is_personal_key_of(_person(request).name)
        return await self._page_of_keys(request, own, *_filters(request, keys, [], "all", "limit", "after"))

    async def _revoke_own(self, request: Request) -> Response:
        return await self._revoke_if(request, reading.is_personal_key_of(_person(request).name))

    async def _revoke_if(self, request: Request, *conditions: ColumnElement[bool]) -> Response:
        def revoke(connection: Connection) -> Key:
            key = reading.get_key(connection, request.path_params["id"], *conditions)
            return writing.revoke(connection, _actor(request), key)

        return JSONResponse((await self._service().write(revoke)).shown())

    async def _page_of_keys(self, request: Request, *conditions: ColumnElement[bool]) -> Response:
        limit = _number(request, "limit", _LARGEST_PAGE) or 100
        if (every := request.query_params.get("all", "false")) not in ("true", "false"):
            raise invalid("all must be true or false.", "all")

        def find(connection: Connection) -> list[Key]:
            more = [] if every == "true" else [reading.is_active()]
            if after := request.query_params.get("after"):
                more.append(keys.c.first_change < reading.get_key(connection, after, *conditions).first_change)
            return reading.find_keys(connection, *conditions, *more, limit=limit + 1)

        return _page(await self._service().read(find), limit)


def _actor(request: Request) -> Actor:
    return Actor(request.user.name, request.user.key_id)


def _person(request: Request) -> Caller:
    person: Caller = request.user
    if not person.signed_in:
        raise GatewayError(403, "Sign in to manage personal keys. A key cannot.", code="sign_in_required")
    forms.text(person.name, "name")
    return person


def _refuse_personal_key(request: Request) -> None:
    """Or an admin's personal key could get round its lifetime."""
    if USED_PERSONAL_KEY in request.state.call.shared:
        message = "A personal key cannot create, rotate or extend keys. Sign in to do that."
        raise GatewayError(403, message, code="sign_in_required")


async def _fields(request: Request) -> dict[str, Any]:
    has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
    return await read_json(request) if has_body else {}


def _filters(request: Request, table: Table, columns: Sequence[str], *others: str) -> list[ColumnElement[bool]]:
    query = request.query_params
    if set(query) - {*columns, *others}:
        raise invalid(f"This route takes only the parameters {', '.join([*columns, *others])}.")
    return [table.c[name] == forms.text(query[name], name) for name in columns if name in query]


def _number(request: Request, name: str, most: int) -> int | None:
    if (given := request.query_params.get(name)) is None:
        return None
    if not re.fullmatch("[0-9]{1,16}", given) or not 1 <= int(given) <= most:
        raise invalid(f"{name} must be a whole number from 1 to {most}.", name)
    return int(given)


def _issued(key: Key, secret: str) -> Response:
    return JSONResponse({"id": key.id, "key": secret} | key.shown(), headers={"cache-control": "no-store"})


def _page(found: Sequence[Key | Change], limit: int) -> Response:
    return JSONResponse(
        {"object": "list", "data": [one.shown() for one in found[:limit]], "has_more": len(found) > limit}
    )
