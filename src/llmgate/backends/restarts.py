"""A server may come back with another model or fewer slots. One that could have is asked again before its next call."""

from __future__ import annotations

import asyncio
import logging
from typing import TYPE_CHECKING

from llmgate.backends.backend import Backend, State
from llmgate.backends.probe import Probe
from llmgate.errors import BackendError, Failure

if TYPE_CHECKING:
    from llmgate.backends.pool import Pool

logger = logging.getLogger("llmgate")
_LONGEST_CHECK = 1.0


class Restarts:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.suspects: dict[Backend, asyncio.Task[None] | None] = {}
        """Each with the check that is running, if one is."""

    def suspect(self, backend: Backend) -> None:
        """A hosted API is many servers, and checks every model's name itself."""
        if backend.probed and backend in self._pool and not backend.server_kind.hosted:
            self.suspects.setdefault(backend, None)

    async def check(self, model: str) -> None:
        """Returns once what is known of the backends that could get a call for `model` is up to date."""
        for backend in [b for b, running in self.suspects.items() if not (running or (b.live and b.probed))]:
            del self.suspects[backend]  # It is asked anyway, before it is let back in.
        served = bool(model) and any(backend.live and backend.serves(model) for backend in self._pool)
        checks = []
        for backend, running in list(self.suspects.items()):
            if backend.state in (State.READY, State.BACKED_OFF) and (not served or backend.serves(model)):
                checks.append(running := running or asyncio.create_task(self._check(backend)))
                self.suspects[backend] = running
        if checks:
            await asyncio.wait(checks)

    async def aclose(self) -> None:
        running = [task for task in self.suspects.values() if task is not None]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        self.suspects.clear()

    async def _check(self, backend: Backend) -> None:
        settled, before = True, backend.state
        try:
            async with asyncio.timeout(_LONGEST_CHECK):
                self._pool.learn(backend, **await Probe(self._pool, backend).discover())
        except BackendError as error:
            settled = error.failure not in (Failure.UNREACHABLE, Failure.DIED)  # If so, the call will find that out.
            if error.failure is Failure.BUSY and backend.state is before:
                self._pool.set_state(backend, State.LOADING, error.message)
        except TimeoutError:
            pass
        except Exception:
            logger.debug("Probing %r failed.", backend.name, exc_info=True)  # The `health` plugin reports it.
        finally:
            self.suspects.pop(backend, None)
        if not settled:
            self.suspect(backend)
