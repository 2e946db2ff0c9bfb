"""Sends a call, and sends it again for as long as the backend refuses something that the call can give up."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from llmgate import Backend, BackendError, Call, CallNext, Failure, Reply
from llmgate.builtin.translate.terms import Terms
from llmgate.protocol import Overflow

BLAMES_CAP = re.compile(r"max_(new_|completion_)?tokens|output tokens|(in|for) the completion")


@asynccontextmanager
async def negotiated(
    write: Callable[[], Call], terms: Terms, call_next: CallNext, *, fit_cap: bool = False
) -> AsyncIterator[Reply]:
    """With `fit_cap`, a prompt that fits the context, but not beside its token cap, gets a lower cap."""
    async with AsyncExitStack() as stack:
        call = write()
        while True:
            try:
                reply = await stack.enter_async_context(call_next(call))
                break
            except BackendError as error:
                if fit_cap and (lower := _within_context(call, error)):
                    call, fit_cap = lower, False
                elif terms.concede(error):
                    call = write()
                else:
                    raise
        terms.accepted()
        yield reply


def capped(call: Call, backend: Backend, cap: int | None) -> Call:
    """A cap that the context cannot hold limits nothing, and some servers refuse it."""
    if cap is None or (cap >= (backend.context_for(call.model) or cap + 1) and _may_be_uncapped(backend)):
        return call
    return call.with_max_tokens(cap)


def _within_context(call: Call, error: BackendError) -> Call | None:
    if error.failure is not Failure.OVERFLOW or not call.max_tokens or not BLAMES_CAP.search(error.message):
        return None
    counts = Overflow.of(error.message)
    if counts.prompt_tokens and counts.context:
        room = counts.context - counts.prompt_tokens
        return call.with_max_tokens(room) if 0 < room < call.max_tokens else None
    # The server then stops where its context ends, which is before the cap.
    return call.without(*call.max_tokens_fields) if call.lease and _may_be_uncapped(call.lease.backend) else None


def _may_be_uncapped(backend: Backend) -> bool:
    return backend.server_kind.refuses_cap_past_context
