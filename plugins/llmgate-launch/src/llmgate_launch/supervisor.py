"""Decides when one replica's process runs. Of all the workers, only the replica's owner has one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import socket
from collections.abc import AsyncIterator
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from llmgate import BackendError, ConfigError, State
from llmgate_launch import readiness
from llmgate_launch.board import TICK
from llmgate_launch.process import Process
from llmgate_launch.status import Phase, Status

if TYPE_CHECKING:
    from llmgate_launch.replica import Replica

logger = logging.getLogger("llmgate.launch")

GIVE_UP_AFTER = 3
LONGEST_PAUSE = 60
STEADY_SECONDS = 30
"""A server that has run this long is forgiven its failures."""


class ServerError(Exception):
    """The message finishes a sentence that begins with the server's name."""


class Supervisor:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._board = replica.board
        self._gateway = replica.gateway
        self._resources = replica.recipe.resources
        self._status = Status()
        self._restart = False
        """Whether it failed, and so should run though no call waits for it."""
        self._board.write(replica.identity, self._status)  # In place of what a dead owner left.

    async def run(self) -> None:
        while True:
            process = Process(self._replica.recipe)
            try:
                async with self._its_turn() as locks:
                    await self._run_once(process, locks)
            except (ServerError, ConfigError, OSError) as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from error  # Its clean-up failed, but it must still end.
                await self._back_off(process, error)
            else:
                self._publish(phase=Phase.STOPPED, pid=None, given_up=False)

    # Starting.

    @contextlib.asynccontextmanager
    async def _its_turn(self) -> AsyncIterator[list[int]]:
        """Waits for a reason to run, and then for its devices."""
        locks = [self._board.lock(resource) for resource in self._resources]

        def take_all(*, place: float) -> bool:
            if all(other >= place for other in self._board.places(self._resources)):
                if all(lock.take() for lock in locks):
                    return True
                release_all()
            return False

        def release_all() -> None:
            for lock in locks:
                lock.release()

        try:
            # With no call waiting it takes no place in line, and so pushes nothing off a device.
            while not (self._runs_unasked() and take_all(place=math.inf)):
                if self._wanted():
                    with self._board.queueing(self._replica.identity, self._resources) as place:
                        while self._wanted() and not take_all(place=place):
                            self._publish(phase=Phase.WAITING, given_up=False)
                            await asyncio.sleep(TICK)
                    if locks[0].held:
                        break
                self._publish(phase=Phase.STOPPED, given_up=False)
                await asyncio.sleep(TICK)
            yield [descriptor for lock in locks for descriptor in lock.descriptors]
        finally:
            release_all()

    def _runs_unasked(self) -> bool:
        server = self._replica.recipe.server
        at_once = not server.on_demand and not (server.idle_timeout and self._status.starts)
        draining = self._replica.backend.state is State.DRAINING
        return (self._restart or at_once) and self._gateway.running and not draining

    async def _run_once(self, process: Process, locks: list[int]) -> None:
        port, began = _free_port(), monotonic()
        self._restart = False
        self._publish(phase=Phase.STARTING, starts=self._status.starts + 1)
        logger.info("Starting server %r on port %d.", self._replica.name, port)
        async with process.running(self._gateway.directory, port, locks):
            try:
                if await self._come_up(process, port):
                    logger.info("Server %r is ready after %.1f s.", self._replica.name, monotonic() - began)
                    await self._serve(process)
            except asyncio.CancelledError:
                await self._let_calls_finish(process)
                raise
            except ServerError:
                if self._status.phase is Phase.STARTING:
                    self._publish(failed_to_start_at=monotonic())
                raise
            finally:
                self._publish(phase=Phase.STOPPING, port=None)

    async def _come_up(self, process: Process, port: int) -> bool:
        """False if it makes way for another model first."""
        pool, recipe = self._gateway.pool, self._replica.recipe
        backend, obstacle = recipe.backend(f"127.0.0.1:{port}"), readiness.NO_ANSWER
        try:
            async with asyncio.timeout(recipe.server.start_timeout):
                while not process.ended:
                    self._publish(pid=process.pid)
                    if self._has_rivals() and not self._wanted():
                        return False
                    if process.pid:
                        obstacle = await readiness.obstacle(pool, backend, recipe.server.ready_path)
                    if not obstacle:
                        with contextlib.suppress(BackendError):
                            slots = await readiness.stated_slots(pool, backend)
                            self._publish(phase=Phase.RUNNING, pid=process.pid, port=port, slots=slots, given_up=False)
                            return True
                    await asyncio.sleep(TICK)
        except TimeoutError:
            late = f"was not ready within {recipe.server.start_timeout:g} s (start_timeout)"
            raise ServerError(f"{late}: {obstacle or 'it did not answer for its slots'}") from None
        raise ServerError(f"{process.ended} before it was ready")

    # Running and stopping.

    async def _serve(self, process: Process) -> None:
        """Returns once the server should stop, and no call can reach it any more."""
        began = used = unrivalled = answering = monotonic()
        while True:
            await asyncio.sleep(TICK)
            now, server = monotonic(), self._replica.recipe.server
            if self._replica.backend.state not in (State.DOWN, State.LOADING):
                answering = now
            if process.ended:
                raise ServerError(process.ended)
            if now - answering > server.start_timeout:
                raise ServerError(f"has not answered for {server.start_timeout:g} s (start_timeout)")
            if now - began > STEADY_SECONDS:
                self._publish(failures=0)
            if not (rivals := self._has_rivals()):
                unrivalled = now
            if busy := self._wanted() or self._board.is_held(self._replica.in_use):
                used = now
            turn_is_over = now - unrivalled > server.swap_wait
            idle = server.idle_timeout is not None and now - used > server.idle_timeout
            if (idle or turn_is_over or (rivals and not busy)) and self._shut_out_calls():
                why = "another needs its device" if rivals else "it is idle"
                logger.info("Stopping server %r: %s.", self._replica.name, why)
                return self._publish(failures=0)
            self._publish(phase=Phase.CLOSING if turn_is_over else Phase.RUNNING)

    def _shut_out_calls(self) -> bool:
        """Only if no worker has any. A worker reads the status after it takes this lock, so none slips in."""
        lock = self._board.lock(self._replica.in_use)
        try:
            if lock.take():
                self._publish(phase=Phase.STOPPING, port=None)
            return lock.held
        finally:
            lock.release()

    async def _let_calls_finish(self, process: Process) -> None:
        """This worker is leaving, but others may have calls on the server."""
        deadline = monotonic() + self._gateway.limits.wait_seconds
        while self._status.port and not process.ended and monotonic() < deadline and not self._shut_out_calls():
            self._publish(phase=Phase.CLOSING)
            await asyncio.sleep(TICK)

    async def _back_off(self, process: Process, error: Exception) -> None:
        failures, problem = self._status.failures + 1, str(error)
        pause = min(self._replica.recipe.server.restart_pause * 2 ** min(failures - 1, 20), LONGEST_PAUSE)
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
        await asyncio.sleep(pause)

    # The board.

    def _wanted(self) -> bool:
        return self._board.is_held(self._replica.wanted)

    def _has_rivals(self) -> bool:
        return bool(self._board.places(self._resources))

    def _publish(self, **changes: Any) -> None:
        status = replace(self._status, **changes)
        if status != self._status:
            self._board.write(self._replica.identity, status)
            self._status = status
            self._replica.refresh()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
