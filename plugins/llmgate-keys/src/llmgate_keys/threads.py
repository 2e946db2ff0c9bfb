"""Keeps blocking work off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


async def in_daemon_thread(work: Callable[[], Result]) -> Result:
    """Abandons the work if cancelled. A pool's thread would keep the process alive while a database hangs."""
    outcome: Future[Result] = Future()

    def perform() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=perform, name="llmgate-keys", daemon=True).start()
    return await asyncio.wrap_future(outcome)
