"""Reads what the pool and the queue hold now."""

from llmgate import Backend, Gateway, State
from llmgate.builtin.metrics.families import GAUGES, Series
from llmgate.builtin.metrics.labels import LabelValues, writable


def read_gauges(gateway: Gateway, labels: LabelValues, most_series: int) -> dict[str, Series]:
    gauges = {name: Series(family, most_series) for name, family in GAUGES.items()}
    gauges["workers"][()][0] = 1
    _read_queue(gauges, gateway, labels)
    for backend in gateway.pool:
        _read_backend(gauges, backend)
        _read_slots(gauges, backend)
    return gauges


def _read_queue(gauges: dict[str, Series], gateway: Gateway, labels: LabelValues) -> None:
    gauges["queue_calls"][()][0] = len(gateway.waiting)
    for call in gateway.waiting:
        model = labels.of_model(call.model, gateway)
        gauges["model_queue_calls"][model, "true" if call.claim.background else "false"][0] += 1
        if not call.claim.background:
            gauges["caller_queue_calls"][model, labels.of("caller", call.caller.name)][0] += 1
    for model in labels.models.values():  # An empty queue is a 0, or averages over time would leave it out.
        for background in ("false", "true"):
            gauges["model_queue_calls"][model, background][0] += 0


def _read_backend(gauges: dict[str, Series], backend: Backend) -> None:
    name = writable(backend.name)
    for state in State:
        gauges["backend_state"][name, state][0] += int(backend.state is state)
    for model in backend.models:
        gauges["model_backends"][writable(model),][0] += int(backend.live)
        if backend.on_demand:
            gauges["model_loaded"][writable(model), name][0] += int(not backend.must_load(model))
    for rank, load in enumerate(backend.loads):
        if load.kv_tokens:
            gauges["kv_tokens"][name, str(rank)][0] += load.kv_tokens
            gauges["kv_tokens_in_use"][name, str(rank)][0] += load.tokens_in_use


def _read_slots(gauges: dict[str, Series], backend: Backend) -> None:
    """A server that loads models on demand has slots for each loaded one. On any other, the models share them."""
    name, uses = writable(backend.name), backend.describe()["slot_use"]
    if slots := sum(use["slots"] or 0 for use in uses) or backend.slots:
        gauges["slots"][name,][0] += slots
    gauges["slots_in_use"][name,][0] += backend.in_flight
    held = {use["model"]: use["in_flight"] for use in uses}
    for model in backend.models if backend.live else ():
        if slots := backend.slots_for(model):
            in_use = held.get(backend.canonical_name(model), 0) if backend.on_demand else backend.in_flight
            gauges["model_slots"][writable(model), name][0] += slots
            gauges["model_slots_in_use"][writable(model), name][0] += in_use
