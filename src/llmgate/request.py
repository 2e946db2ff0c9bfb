"""Makes a call of a request, whether it came over HTTP or from this process, and checks its body."""

from __future__ import annotations

import asyncio
import os
import random
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

from msgspec.structs import replace

from llmgate.call import Call, Client
from llmgate.config.settings import MIB
from llmgate.errors import GatewayError, invalid
from llmgate.headers import Headers
from llmgate.protocol.body import Body, JsonBody
from llmgate.protocol.dialects.operation import Operation
from llmgate.protocol.form import FormBody, content_type_parameter
from llmgate.record import Record
from llmgate.reply import Reply
from llmgate.routes import ModelRoute

if TYPE_CHECKING:
    from llmgate.gateway import Gateway

_ids = random.Random()  # `secrets` would cost a system call, and the host may seed the module's own generator.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ids.seed)

_LONGEST_MODEL_NAME = 1024
_PARSE_IN_THREAD_ABOVE = 2 * MIB


class Requester(Client):
    """What the pipeline needs of a client. This base is code in the same process; `HttpRequester` is the other kind."""

    on_accepted: Callable[[], object] | None = None

    def __init__(self, body: bytes) -> None:
        self._body = body
        self.raised: Exception | None = None
        """What its own code raised while it held the reply."""

    def queued(self) -> None:
        self.accepted()

    def accepted(self) -> None:
        if self.on_accepted is not None:
            self.on_accepted()

    async def read_body(self, caller: str, limit: int) -> bytes:
        if len(self._body) > limit:
            raise too_large(limit)
        return self._body

    def turn_to_parse(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def cancel_on_hang_up(self, streaming: bool) -> AbstractContextManager[None]:
        return nullcontext()

    async def finish(self, reply: Reply) -> bool:
        """Sends what is left of the reply, and returns whether the client has had all of it."""
        return reply.stream is None or reply.attempt is None or reply.attempt.outcome == "ok"

    def caused(self, error: Exception) -> bool:
        """Whether an error is the client's own doing, and no failure of the call."""
        return error is self.raised and not isinstance(error, GatewayError)


def new_id() -> str:
    return f"req_{_ids.getrandbits(96):024x}"


def new_call(
    gateway: Gateway, call_id: str, route: ModelRoute, headers: Headers, scope: Mapping[str, Any], client: Client
) -> Call:
    record, method, query = Record(call_id, route.path, time.time()), scope["method"], scope.get("query_string", b"")
    return Call(gateway, record, route, route, route.path, method, query, headers, scope, client)


async def with_body(call: Call, raw: bytes, client: Requester) -> Call:
    """The call with its body, model and choices, once the caller is known to be allowed them."""
    if len(raw) <= _PARSE_IN_THREAD_ABOVE:
        return _checked(call, _parse(call, raw))

    def parse() -> Call:
        (body := _parse(call, raw)).tokens()  # The body remembers its estimate, which takes as long again.
        return _checked(call, body)

    async with client.turn_to_parse():
        return await asyncio.to_thread(parse)


def parse_json(call: Call, raw: bytes) -> JsonBody:
    content_type = call.headers.raw.get(b"content-type", b"")
    charset = content_type_parameter(content_type, "charset") if b";" in content_type and not raw.isascii() else ""
    return JsonBody.parse(raw, call.gateway.limits.nesting, charset)


def too_large(limit: int, when: str = "") -> GatewayError:
    return GatewayError(413, f"The body is larger than {limit} bytes{when} (limits.body_bytes).", code="limit_exceeded")


def refuse_unserved_vote(call: Call) -> None:
    """Servers ignore the field, so one unchecked answer would pass for the result of a vote."""
    header = call.headers.raw.get(b"x-llmgate-redundancy")
    if (header is None and "redundancy" not in call.body) or "ballots" in call.notes or not call.route.gated:
        return
    if call.get("redundancy") not in (None, 1, "1") or (header or b"1").strip() != b"1":
        raise invalid("This gateway holds no votes. Its operator can list the `vote` plugin.", "redundancy")


def _parse(call: Call, raw: bytes) -> Body:
    """curl and PowerShell label JSON as a form or as text, so the label decides only for multipart."""
    content_type, wanted = call.headers.raw.get(b"content-type", b""), call.route.body
    if content_type[:19].lower() == b"multipart/form-data":
        if wanted == "json":
            raise GatewayError(415, f"{call.path} takes JSON, not a form.", code="unsupported_media")
        return FormBody(raw, content_type)
    if wanted == "form":
        raise GatewayError(415, f"{call.path} takes multipart/form-data.", code="unsupported_media")
    if not call.route.gated and raw.lstrip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe")[:1] != b"{":
        return Body(raw, content_type)
    return parse_json(call, raw)


def _checked(call: Call, body: Body) -> Call:
    route, record = call.route, call.record
    model = body.get("model") if route.gated else _passthrough_model(call, body)
    if not model and (route.needs_model or model not in (None, "")):
        raise invalid("The body must name a `model`, as a string.", param="model")
    model = model or ""
    if type(model) is not str or len(model) > _LONGEST_MODEL_NAME:
        raise invalid(f"`model` must be a string of at most {_LONGEST_MODEL_NAME} characters.", param="model")
    stream = body.get("stream")
    if stream is None:
        stream = route.streams
    elif type(stream) is not bool:
        raise invalid("`stream` must be true or false.", param="stream")
    record.requested_model = record.model = model
    record.stream = stream
    if model and not call.caller.may_use(model):
        message = f"This caller may not use the model {model!r}."
        raise GatewayError(403, message, code="model_not_allowed", param="model")
    call = replace(
        call, body=body, model=model, requested_model=model, stream=stream, user=route.dialect.end_user(body)
    )
    if not route.gated:
        call.claim.slots = 0
    elif route.operation.choices and body.views(route.operation.counted):
        _check_choices(route.operation, body, call.gateway.limits.choices)
        call.claim.slots = call.choices * call.prompts
    return call


def _passthrough_model(call: Call, body: Body) -> object:
    named = [value for name, value in parse_qsl(call.query.decode("latin-1")) if name.casefold() == "model"]
    named += map(body.get, body.spellings((call.route.model_field(body),)))
    if len(named) > 1:
        raise invalid("The request must name `model` only once.", param="model")
    return named[0] if named else None


def _check_choices(operation: Operation, body: Body, limit: int) -> None:
    stated = operation.stated_choices(body)
    for name, count in stated:
        if type(count) is not int or count < 1:
            raise invalid(f"`{name}` must be a positive integer.", param=name)
        if count > limit:
            raise invalid(f"`{name}` is above {limit} (limits.choices).", code="limit_exceeded", param=name)
    if len(set(dict(stated).values())) > 1:
        spelled = " and ".join(f"`{name}`" for name in sorted(operation.choices))
        raise invalid(f"{spelled} differ, and servers disagree on which counts.", param=min(operation.choices))
