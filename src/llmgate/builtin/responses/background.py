"""Runs a response with no client waiting for it. It is a call of its own, with its own record, limits and charge."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from llmgate import Call, GatewayError, fan_out
from llmgate.builtin.responses.history import UNFINISHED, Turn
from llmgate.builtin.responses.store import Store
from llmgate.protocol import Event, Json, loads, response_error, response_object

logger = logging.getLogger("llmgate")

STOPPED = GatewayError(503, "The gateway stopped before the response was finished.", code="shutting_down")
_CHECK_SECONDS = 1


class Job:
    def __init__(self, call: Call, turn: Turn, store: Store) -> None:
        self.caller, self.streams, self.size = call.caller.name, call.stream, len(call.body.raw)
        self.response: Json = response_object(call.requested_model, turn.sent) | {"status": "queued", "store": True}
        self.id: str = self.response["id"]
        self.error: GatewayError | None = None
        self._call, self._turn, self._store = call, turn, store
        self._events: list[Event] = []
        self._changed, self._accepted = asyncio.Event(), asyncio.Event()
        self._cancelled = False
        self._add({"type": "response.created", "response": self.response})
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._wake)

    async def accepted(self) -> None:
        """Raises what would have refused the call at once."""
        await self._accepted.wait()
        if self.error is not None:
            await self._store.delete(self.id)
            raise self.error

    def cancel(self) -> None:
        self._cancelled = True
        self.task.cancel()

    async def events(self, after: int = -1) -> AsyncIterator[Event]:
        while after + 1 < len(self._events) or not self.task.done():
            if after + 1 < len(self._events):
                yield self._events[after := after + 1]
            else:
                self._changed.clear()
                await self._changed.wait()
        if self.error or self._cancelled:
            raise self.error or GatewayError(409, "The response was cancelled.", code="response_cancelled")

    async def _run(self) -> None:
        try:
            await self._store.mark("running", self.id)
            await self._store.put(self.response | {"status": "in_progress"}, self._turn.items())
            async with fan_out() as tasks:
                tasks.start_soon(self._follow_other_workers)
                await self._answer()
        except asyncio.CancelledError:
            if not self._cancelled:
                await self._fail(STOPPED)
        except GatewayError as error:
            await self._fail(error)
        except Exception:
            logger.exception("The background response of call %s failed.", self._call.id)
            await self._fail(GatewayError(500, "The gateway failed. The log has the cause.", code="internal_error"))

    async def _answer(self) -> None:
        call, body = self._call, loads(self._turn.sent.raw) | {"store": False}
        del body["background"]
        submit = partial(call.gateway.submit, caller=call.caller, headers=call.headers, accepted=self._accepted.set)
        async with submit(call.path, body) as reply:
            if reply.stream is None:
                await self._finish(reply.json())
            async for event in reply.events():
                if (data := event.json()) and data.get("type") != "response.created":
                    if isinstance(data.get("response"), dict):
                        data["response"] = await self._finish(data["response"])
                    self._add(data)

    async def _finish(self, response: Json) -> Json:
        """Stores it under the id that the client has, if it has ended."""
        response |= {name: self.response[name] for name in ("id", "created_at", "background", "store")}
        if response.get("status") not in UNFINISHED and not await self._store.is_marked("cancelled", self.id):
            await self._store.put(response, self._turn.items())
        return response

    async def _fail(self, error: GatewayError) -> None:
        self.error = error
        with suppress(GatewayError):
            await self._finish(failed(self.response, error))

    async def _follow_other_workers(self) -> None:
        while not await self._store.is_marked("cancelled", self.id):
            await asyncio.sleep(_CHECK_SECONDS)
            await self._store.mark("running", self.id)
        self.cancel()

    def _wake(self, task: object) -> None:
        self._accepted.set()
        self._changed.set()

    def _add(self, data: Json) -> None:
        if self.streams:
            self._events.append(Event.sse(data | {"sequence_number": len(self._events)}, data.get("type")))
            self._changed.set()


def failed(response: Json, error: GatewayError) -> Json:
    return response | {"status": "failed", "error": response_error(error)}
