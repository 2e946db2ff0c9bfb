"""Prometheus metrics at /metrics."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from itertools import count

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmgate import Call, Count, Endpoint, Gateway, GatewayError, Record, checked, fan_out, hookimpl
from llmgate.builtin.metrics.counts import Counts
from llmgate.builtin.metrics.families import Rows, exposition
from llmgate.builtin.metrics.gauges import read_gauges
from llmgate.builtin.metrics.labels import LabelValues
from llmgate.builtin.metrics.workers import ReportFile, is_a_worker, report_file

logger = logging.getLogger("llmgate")
_WRITE_SECONDS = 1
_CANNOT_SHARE = "The workers cannot share their metrics ({}). Set TMPDIR to a folder that they can write to."
_numbers = count()


class Metrics:
    """Counts calls, tokens, costs and times, for Prometheus."""

    @checked
    def __init__(self, most_labels: Count = 200, most_series: Count = 2000) -> None:
        self._labels, self._most_series = LabelValues(most_labels), most_series
        self._counts = Counts(self._labels, most_series)
        # Every worker makes a host's gateways in the same order, so this tells them apart.
        self._number = next(_numbers)
        self._file: ReportFile | None = None
        self._problem = ""

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        self._file, self._problem = None, ""
        with ExitStack() as stack:
            if is_a_worker():
                try:
                    self._join(stack, gateway.stores.kept.setdefault("metrics", self._number))
                except OSError as error:
                    self._problem = _CANNOT_SHARE.format(error)
                    logger.error(self._problem)
            async with fan_out() as tasks:
                if self._file is not None:
                    tasks.start_soon(self._keep_writing, self._file, gateway)
                yield

    @hookimpl
    def observe(self, record: Record, call: Call) -> None:
        self._counts.add(record, call)

    @hookimpl
    def endpoints(self) -> list[Endpoint]:
        return [Endpoint(Route("/metrics", self._serve), "viewers")]

    def _join(self, stack: ExitStack, number: int) -> None:
        self._file = stack.enter_context(report_file(number))
        inherited = self._file.last_written()
        for name, series in self._counts.series.items():
            series.clear()  # If this plugin has run before, those counts are in a file already.
            series.update(inherited.get(name, {}))

    async def _keep_writing(self, file: ReportFile, gateway: Gateway) -> None:
        try:
            while True:
                with suppress(OSError):  # A scrape reports it.
                    file.write(self._read(gateway))
                await asyncio.sleep(_WRITE_SECONDS)
        finally:
            with suppress(OSError):
                file.write({**self._counts.series})

    def _read(self, gateway: Gateway) -> dict[str, Rows]:
        return {**self._counts.series, **read_gauges(gateway, self._labels, self._most_series)}

    async def _serve(self, request: Request) -> Response:
        if self._problem:  # One worker's numbers would pass for the gateway's.
            raise GatewayError(503, self._problem, code="metrics_unavailable")
        metrics = self._read(request.app)
        metrics = _copied(metrics) if self._file is None else await _with_other_workers(metrics, self._file, request)
        text = await asyncio.to_thread(exposition, metrics)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


def _copied(metrics: Mapping[str, Rows]) -> dict[str, Rows]:
    return {name: {labels: row.copy() for labels, row in rows.items()} for name, rows in metrics.items()}


async def _with_other_workers(own: dict[str, Rows], file: ReportFile, request: Request) -> dict[str, Rows]:
    _, port = request.scope.get("server") or ("", None)
    try:
        file.scraped_at(port)
        file.write(own)
        return await asyncio.to_thread(file.total, port, shares_state=request.app.shares_state)
    except OSError as error:
        raise GatewayError(503, _CANNOT_SHARE.format(error), code="metrics_unavailable") from error
