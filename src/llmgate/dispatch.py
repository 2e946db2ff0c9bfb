from __future__ import annotations

import sys
from types import TracebackType
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from llmgate.call import Call
from llmgate.candidates import Candidates
from llmgate.claim import Lease
from llmgate.errors import PluginError
from llmgate.reply import Reply

if TYPE_CHECKING:
    from llmgate.chain import Chain


class Dispatch(Struct, eq=False):
    """The inside of `handle`: route → admit → attempt. A struct, since generator-based managers cost more."""

    _chain: Chain
    _call: Call
    _admission: Any = None
    _lease: Any = None
    _attempt: Any = None

    async def __aenter__(self) -> Reply:
        chain, call = self._chain, replace(self._call, claim=self._call.claim.copy())
        backends = Candidates(call, chain.route, call.claim.savings)
        await backends.refresh()
        self._admission = chain.admit.run(call, backends)
        if not hasattr(self._admission, "__aenter__"):
            raise PluginError(chain.admit.plugin, "admit must be an @asynccontextmanager that yields a Lease")
        self._lease = lease = await self._admission.__aenter__()
        if type(lease) is not Lease or lease.backend not in backends.ranked:
            await self._admission.__aexit__(None, None, None)
            raise PluginError(chain.admit.plugin, "admit must yield a Lease on one of the backends that it was given")
        lease.backend.in_flight += lease.slots
        try:
            call.client.admitted()
            self._attempt = chain.attempt(replace(call, lease=lease))
            reply: Reply = await self._attempt.__aenter__()
            return reply
        except BaseException:
            lease.backend.in_flight -= lease.slots
            await self._admission.__aexit__(*sys.exc_info())
            raise

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            await self._attempt.__aexit__(kind, error, traceback)
        finally:
            self._lease.backend.in_flight -= self._lease.slots
            await self._admission.__aexit__(kind, error, traceback)
