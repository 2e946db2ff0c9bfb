"""The floor under llmgate: its server and its connections, with no key, no JSON and no plugin. Usage: PORT URL..."""

import asyncio
import itertools
import sys

import uvicorn
from starlette.types import Receive, Scope, Send

from llmgate import Gateway, UpstreamRequest
from llmgate.cli.connection import protocol_for
from llmgate.cli.tuning import tune_process
from llmgate.config.settings import Limits, Timeouts
from llmgate.server.request import read_body
from llmgate.upstream.address import Address
from llmgate.upstream.transports.direct import DirectTransport


class Relay:
    def __init__(self, urls: list[str]) -> None:
        self._transports = itertools.cycle(
            [DirectTransport(Address.parse(url), None, None, lambda: None) for url in urls]
        )
        self._timeouts, self._limits = Timeouts(), Limits()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await read_body(receive, {}, self._limits.body_bytes, lambda size: None)
        headers = {b"content-type": b"application/json"}
        request = UpstreamRequest("POST", scope["raw_path"], headers, body, self._timeouts)
        response = await next(self._transports).send(request)
        hang_up = asyncio.ensure_future(receive()) if response.headers.pop(b"transfer-encoding", None) else None
        try:
            await send({"type": "http.response.start", "status": 200, "headers": response.headers.items()})
            while not (hang_up and hang_up.done()) and (chunk := await response.read(self._timeouts.silence)):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            await response.aclose()


if __name__ == "__main__":
    tune_process()
    uvicorn.run(
        Relay(sys.argv[2:]),
        port=int(sys.argv[1]),
        http=protocol_for(Gateway()),
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=8192,
    )
