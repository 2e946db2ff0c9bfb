"""Decides when one replica's process runs. Of all the workers, only the replica's owner has one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import secrets
import socket
from collections.abc import AsyncIterator
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from llmgate import BackendError, ConfigError, State, backoff
from llmgate_launch import readiness
from llmgate_launch.process import Process
from llmgate_launch.shared_state import POLL_SECONDS
from llmgate_launch.status import Phase, Status

if TYPE_CHECKING:
    from llmgate_launch.replica import Replica

logger = logging.getLogger("llmgate.launch")

GIVE_UP_AFTER = 3
MAX_PAUSE = 60
STABLE_SECONDS = 30
"""A server's count of failures is reset once it has run this long."""


class ServerError(Exception):
    """The message finishes a sentence that begins with the server's name."""


class Supervisor:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._shared = replica.shared
        self._gateway = replica.gateway
        self._resources = replica.spec.resources
        self._status = Status()
        self._restart = False
        """Whether it failed, and so should run though no call waits for it."""
        self._unloaded = False
        """Whether an admin stopped it, so that only a call may start it."""
        self._shared.write(replica.identity, self._status)  # Replaces any status that a dead owner left.

    async def run(self) -> None:
        while True:
            key = secrets.token_hex(16) if self._replica.spec.needs_key else None
            process = Process(self._replica.spec.with_key(key))
            try:
                async with self._holding_devices() as locks:
                    await self._run_once(process, locks, key)
            except (ServerError, ConfigError, OSError) as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from error  # Its clean-up failed, but it must still end.
                await self._back_off(process, error)
            else:
                self._publish(phase=Phase.STOPPED, pid=None, given_up=False)

    # Starting.

    @contextlib.asynccontextmanager
    async def _holding_devices(self) -> AsyncIterator[list[int]]:
        """Waits for a reason to run, and then for its devices."""
        locks = [self._shared.lock(resource) for resource in self._resources]

        def take_all(*, queued_at: float) -> bool:
            if all(other >= queued_at for other in self._shared.queued_times(self._resources)):
                if all(lock.take() for lock in locks):
                    return True
                release_all()
            return False

        def release_all() -> None:
            for lock in locks:
                lock.release()

        try:
            self._finish_unload()
            # With no call waiting it does not queue, and so displaces no other server.
            while not (self._starts_without_calls() and take_all(queued_at=math.inf)):
                if self._wanted():
                    with self._shared.queued(self._replica.identity, self._resources) as queued_at:
                        while self._wanted() and not take_all(queued_at=queued_at):
                            self._publish(phase=Phase.WAITING, given_up=False)
                            await self._pause(POLL_SECONDS)
                    if locks[0].held:
                        break
                self._publish(phase=Phase.STOPPED, given_up=False)
                await self._pause(POLL_SECONDS)
            yield [descriptor for lock in locks for descriptor in lock.descriptors]
        finally:
            release_all()

    def _starts_without_calls(self) -> bool:
        server = self._replica.spec.server
        at_once = not server.on_demand and not (server.idle_timeout and self._status.starts)
        draining = self._replica.backend.state is State.DRAINING
        return (self._restart or at_once) and self._gateway.running and not (draining or self._unloaded)

    async def _run_once(self, process: Process, locks: list[int], key: str | None) -> None:
        port, began = self._replica.spec.fixed_port or _free_port(), monotonic()
        self._restart = self._unloaded = False
        self._publish(phase=Phase.STARTING, starts=self._status.starts + 1, key=key)
        logger.info("Starting server %r on port %d.", self._replica.name, port)
        async with process.running(self._gateway.directory, port, locks):
            try:
                if await self._wait_until_ready(process, port):
                    logger.info("Server %r is ready after %.1f s.", self._replica.name, monotonic() - began)
                    await self._serve(process)
            except asyncio.CancelledError:
                await self._drain(process)
                raise
            except ServerError:
                if self._status.phase is Phase.STARTING:
                    self._publish(failed_to_start_at=monotonic())
                raise
            finally:
                self._publish(phase=Phase.STOPPING, port=None)

    async def _wait_until_ready(self, process: Process, port: int) -> bool:
        """Returns False if it should stop first, because another model needs the device or an admin asked."""
        pool, spec = self._gateway.pool, self._replica.spec.with_key(self._status.key)
        backend, problem = spec.backend(spec.url(port)), readiness.NO_ANSWER
        try:
            async with asyncio.timeout(spec.server.start_timeout):
                while not process.ended:
                    self._publish(pid=process.pid)
                    if (self._contended() or self._must_unload()) and not self._wanted():
                        return False
                    if process.pid:
                        problem = await readiness.why_not_ready(pool, backend, spec.server.ready_path)
                    if not problem:
                        with contextlib.suppress(BackendError):
                            slots = await readiness.stated_slots(pool, backend)
                            self._publish(phase=Phase.RUNNING, pid=process.pid, port=port, slots=slots, given_up=False)
                            return True
                    await asyncio.sleep(POLL_SECONDS)
        except TimeoutError:
            late = f"was not ready within {spec.server.start_timeout:g} s (start_timeout)"
            raise ServerError(f"{late}: {problem or 'it did not answer for its slots'}") from None
        raise ServerError(f"{process.ended} before it was ready")

    # Running and stopping.

    async def _serve(self, process: Process) -> None:
        """Returns once the server should stop, and no call can reach it any more."""
        began = used_at = uncontended_at = answered_at = monotonic()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now, server = monotonic(), self._replica.spec.server
            backend = self._replica.backend
            frozen = backend.state is State.SILENT and not backend.in_flight  # With calls, it may only be busy.
            if backend.state not in (State.DOWN, State.LOADING) and not frozen:
                answered_at = now
            if process.ended:
                raise ServerError(process.ended)
            if now - answered_at > server.start_timeout:
                raise ServerError(f"has not answered for {server.start_timeout:g} s (start_timeout)")
            if now - began > STABLE_SECONDS:
                self._publish(failures=0)
            if not (contended := self._contended()):
                uncontended_at = now
            if busy := self._wanted() or self._shared.is_held(self._replica.in_use):
                used_at = now
            unload = self._must_unload()
            closing = unload or now - uncontended_at > server.swap_wait
            idle = server.idle_timeout is not None and now - used_at > server.idle_timeout
            if (idle or closing or (contended and not busy)) and self._try_begin_stop():
                why = "an admin asked" if unload else "another needs its device" if contended else "it is idle"
                logger.info("Stopping server %r: %s.", self._replica.name, why)
                return self._publish(failures=0)
            self._publish(phase=Phase.CLOSING if closing else Phase.RUNNING)

    def _try_begin_stop(self) -> bool:
        """Fails if any worker has a call on it. Workers read the status after taking this lock, so none slips in."""
        lock = self._shared.lock(self._replica.in_use)
        try:
            if lock.take():
                self._publish(phase=Phase.STOPPING, port=None)
            return lock.held
        finally:
            lock.release()

    async def _drain(self, process: Process) -> None:
        """This worker is leaving, but others may have calls on the server."""
        deadline = monotonic() + self._gateway.limits.wait_seconds
        while self._status.port and not process.ended and monotonic() < deadline and not self._try_begin_stop():
            self._publish(phase=Phase.CLOSING)
            await asyncio.sleep(POLL_SECONDS)

    async def _back_off(self, process: Process, error: Exception) -> None:
        failures, problem = self._status.failures + 1, str(error)
        pause = backoff(failures - 1, self._replica.spec.server.restart_pause, MAX_PAUSE)
        if not isinstance(error, ServerError):
            problem = f"could not be run ({problem.rstrip('.')})"
            self._publish(failed_to_start_at=monotonic())
        logger.log(
            logging.ERROR if failures >= GIVE_UP_AFTER else logging.WARNING,
            "Server %r %s. Failures in a row: %d. The next try is in %g s. %s",
            *(self._replica.name, problem, failures, pause),
            "\n    ".join(["Its output ended:", *process.output]) if process.output else "It printed nothing.",
        )
        self._restart = True
        self._publish(
            phase=Phase.PAUSED,
            pid=None,
            failures=failures,
            given_up=failures >= GIVE_UP_AFTER,
            error=problem,
            output=tuple(process.output),
        )
        await self._pause(pause)

    async def _pause(self, seconds: float) -> None:
        """Waits while no process runs, so that an unload has nothing to wait for."""
        end = monotonic() + seconds
        while (left := end - monotonic()) > 0:
            await asyncio.sleep(min(left, POLL_SECONDS))
            self._finish_unload()

    def _finish_unload(self) -> None:
        if self._must_unload():
            self._unloaded = True
            self._shared.clear_flag(self._replica.unload)

    # Shared state.

    def _wanted(self) -> bool:
        return self._shared.is_held(self._replica.wanted)

    def _must_unload(self) -> bool:
        return self._shared.has_flag(self._replica.unload)

    def _contended(self) -> bool:
        return bool(self._shared.queued_times(self._resources))

    def _publish(self, **changes: Any) -> None:
        status = replace(self._status, **changes)
        if status != self._status:
            self._shared.write(self._replica.identity, status)
            self._status = status
            self._replica.refresh()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
