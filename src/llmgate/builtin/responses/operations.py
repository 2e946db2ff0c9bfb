"""Answers the requests about a response that is held here: get, delete, cancel and list its input."""

import re
from urllib.parse import parse_qsl

from llmgate import Call, GatewayError, Reply, invalid
from llmgate.builtin.responses.background import STOPPED, Job, failed
from llmgate.builtin.responses.history import UNFINISHED, input_page
from llmgate.builtin.responses.store import Store, Stored
from llmgate.protocol import RESPONSES, Event, Json

PATH = re.compile(r"(?:/v1)?/responses/(?!input_tokens$)(?P<id>[^/]+)(?P<action>/cancel|/input_items)?")


async def answer(call: Call, action: str, name: str, stored: Stored, store: Store, job: Job | None) -> Reply:
    if (response := stored.response) is None:
        raise not_found(name)
    running = response.get("status") in UNFINISHED
    if running and job is None and not await store.is_marked("running", name):
        response, running = failed(response, STOPPED), False
    match call.method, action:
        case "GET", "":
            return _got(call, response, job)
        case "GET", "/input_items":
            return Reply.of_json(input_page(name, stored.input or [], call.query))
        case "DELETE", "":
            if running:
                await _cancel(name, store, job)
            await store.delete(name)
            return Reply.of_json({"id": name, "object": "response.deleted", "deleted": True})
        case "POST", "/cancel":
            if not response.get("background"):
                raise invalid("Only a response that was made with `background` can be cancelled.")
            if running:
                await _cancel(name, store, job)
                await store.put(response := response | {"status": "cancelled"}, stored.input)
            return Reply.of_json(response)
    allowed = {"": "GET, DELETE", "/cancel": "POST", "/input_items": "GET"}[action]
    raise GatewayError(405, f"This path takes {allowed}.", code="method_not_allowed", headers={"allow": allowed})


def not_found(name: str) -> GatewayError:
    return GatewayError(404, f"No response with id {name[:200]!r} was found.", code="object_not_found")


async def _cancel(name: str, store: Store, job: Job | None) -> None:
    await store.mark("cancelled", name)
    if job is not None:
        job.cancel()


def _got(call: Call, response: Json, job: Job | None) -> Reply:
    asked = dict(parse_qsl(call.query.decode("latin-1")))
    if asked.get("stream", "").lower() != "true":
        return Reply.of_json(response)
    if not re.fullmatch(r"-1|[0-9]{1,9}", after := asked.get("starting_after", "-1")):
        raise invalid("`starting_after` must be a sequence number.", "starting_after")
    if job is not None and job.streams:
        return Reply.of_events(job.events(int(after)))
    if response.get("status") not in ("completed", "incomplete"):
        raise invalid("This response has no stream to read here. Poll it without `stream`.", "stream")
    *events, last = RESPONSES.as_events(response) or ()
    if after == "-1":
        return Reply.of_events([*events, last])
    # Its own events are gone, and others would not fit those that the client has had. The last holds all of it.
    return Reply.of_events([Event.sse((last.json() or {}) | {"sequence_number": int(after) + 1}, last.name)])
