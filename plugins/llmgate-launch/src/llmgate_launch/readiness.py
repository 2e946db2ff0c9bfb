"""What to ask a server that has just been started."""

from llmgate import Backend, BackendError, Failure, Pool, Probe

NO_ANSWER = "nothing answered on 127.0.0.1 at its {port}, or at its url if it has one"
_TIMEOUT = 30  # SGLang's /health generates a token.


async def why_not_ready(pool: Pool, backend: Backend, path: str | None) -> str:
    """Empty if the server is ready. With an empty `path`, any answer but a server error shows that it is."""
    try:
        reply = await pool.fetch(backend, asked := "/health" if path is None else path or "/", timeout=_TIMEOUT)
        if reply.status == 404 and path is None:
            reply = await pool.fetch(backend, asked := "/v1/models", timeout=_TIMEOUT)
    except BackendError:
        return NO_ANSWER
    ready = reply.status < 500 if path == "" else 200 <= reply.status < 300
    return "" if ready else f"GET {asked.partition('?')[0]} answered {reply.status}"


async def stated_slots(pool: Pool, backend: Backend) -> int | None:
    """Asked here, and not left to `health`, because waiting calls are let in the moment that the server is ready."""
    try:
        return (await Probe(pool, backend, _TIMEOUT).discover()).get("slots")
    except BackendError as error:
        if error.failure not in (Failure.MISCONFIGURED, Failure.BUSY):
            raise  # No answer at all does not show that there is no limit.
        return None
