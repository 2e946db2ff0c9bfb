"""Serves any client on any backend, by translating through chat completions where a backend's own route will not do."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

from cachetools import TTLCache

from llmgate import (
    Backend,
    BackendError,
    Call,
    CallNext,
    Count,
    Failure,
    GatewayError,
    ModelRoute,
    Reply,
    Replying,
    Stage,
    checked,
    hookimpl,
)
from llmgate.builtin.translate import native
from llmgate.builtin.translate.answers.write_ollama import load_answer
from llmgate.builtin.translate.embeddings import embed
from llmgate.builtin.translate.exchange import Exchange, Options, refused_here
from llmgate.builtin.translate.memos import CallMemos
from llmgate.builtin.translate.reading import hub_of
from llmgate.builtin.translate.requests.from_ollama import only_loads
from llmgate.builtin.translate.sending import negotiated
from llmgate.builtin.translate.terms import Known, Terms
from llmgate.builtin.translate.ways import COUNT_INPUT, EMBEDDINGS, Mode, Way, Ways, has_other_routes, own_route
from llmgate.protocol import OLLAMA, OPENAI, Json

_REFUSAL_SECONDS = 3600
_MOST_NAMED = 20


class Translate:
    """Translates a call if its backend lacks the route, or if the backend's own route would lose part of it."""

    stage = Stage.RESUME.before  # `resume` continues an answer in chat.

    @checked
    def __init__(
        self,
        mode: Mode = "auto",
        backends: Mapping[str, Mode] | None = None,
        max_tokens: Count = 8192,
        cache_marks: bool = True,
    ) -> None:
        self._ways = Ways(mode, backends or {})
        self._options = Options(max_tokens, cache_marks)
        self._refused: Known = TTLCache(10_000, _REFUSAL_SECONDS)
        self._memos = CallMemos()

    @hookimpl
    def endpoints(self) -> list[ModelRoute]:
        return [COUNT_INPUT]

    @hookimpl
    def translates(self, backend: Backend, route: ModelRoute) -> bool:
        return self._ways.other_route(backend, route) is not None

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        """What cannot be translated goes where it need not be, or is refused before it waits."""
        if call.route.dialect is OPENAI or not own_route(call).operation.has_prompt:
            return backends
        untranslated = [backend for backend in backends if self._ways.choose(call, backend) is None]
        try:
            if len(untranslated) < len(backends):
                hub_of(call)
        except GatewayError:
            if not untranslated:
                raise
            return untranslated
        return backends

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        if call.route.dialect is OPENAI and backend.has_route(call.route):
            return call_next(call)
        return self._either_way(call, backend, call_next) if has_other_routes(call) else call_next(call)

    @asynccontextmanager
    async def _either_way(self, call: Call, backend: Backend, call_next: CallNext) -> AsyncIterator[Reply]:
        way, terms = self._ways.choose(call, backend), Terms(self._refused, backend.key, call.model)
        call.record.notes["translate"] = note = _note(call, way)
        async with AsyncExitStack() as stack:
            try:
                reply = await stack.enter_async_context(self._sent(call, backend, way, terms, call_next))
            except BackendError as error:
                missing = _is_404(call, error)
                if way is not None or not (way := self._ways.after_refusal(call, backend, error, missing=missing)):
                    raise
                note |= _note(call, way)
                reply = await stack.enter_async_context(self._sent(call, backend, way, terms, call_next))
                if missing:
                    self._ways.found_missing(call, backend)  # Only now, since an unknown model gets a 404 too.
            if way is not None:
                self._ways.translated(call, backend)
            headers = {"x-llmgate-translation": note["way"]}
            if terms.left_out:
                note["left_out"] = [name[:60] for name in terms.left_out[:_MOST_NAMED]]
                headers["x-llmgate-left-out"] = ", ".join(note["left_out"])
            yield reply.with_headers(headers)

    def _sent(self, call: Call, backend: Backend, way: Way | None, terms: Terms, call_next: CallNext) -> Replying:
        if way is None or way.route is EMBEDDINGS:
            terms.left_out += call.notes.get("chat_fields", ())
        if way is None:
            return negotiated(lambda: native.suited(call, backend, terms), terms, call_next)
        if call.route.dialect is OLLAMA and only_loads(call):
            return nullcontext(Reply.of_json(load_answer(call)))
        if way.route is EMBEDDINGS:
            return embed(call, terms, call_next)
        try:
            hub = hub_of(call)
        except GatewayError as error:
            raise refused_here(error) from None
        terms.left_out += hub.left_out
        exchange = Exchange(call, backend, way.route, hub, terms, self._options, self._memos)
        return exchange.answer(call_next) if call.route.gated else _counted(call, backend, exchange)


@asynccontextmanager
async def _counted(call: Call, backend: Backend, exchange: Exchange) -> AsyncIterator[Reply]:
    tokens, estimated = await exchange.count_tokens()
    answer: Json = {"input_tokens": tokens} | ({"estimated": True} if estimated else {})
    answer |= {"object": "response.input_tokens"} if call.route is COUNT_INPUT else {}
    yield Reply(backend=backend).with_json(answer)


def _note(call: Call, way: Way | None) -> Json:
    return {"way": f"{own_route(call).name}-to-{way.route.name}", "why": way.why} if way else {"way": "native"}


def _is_404(call: Call, error: BackendError) -> bool:
    """A server may word it in any way. One about a stored object is `REJECTED`."""
    status = call.lease.attempt.status if call.lease and call.lease.attempt else None
    return error.failure is Failure.NO_ROUTE or (error.failure is Failure.MISCONFIGURED and status == 404)
