from urllib.parse import quote

from llmgate.backends.kinds.base import (
    AGENTS_TOOLS,
    COMMON_PATHS,
    LOST_IN_MESSAGES,
    LOST_IN_RESPONSES,
    TRANSCRIPTION_PATHS,
    ServerKind,
    template_switch,
)
from llmgate.backends.probe import Probe, least
from llmgate.protocol.jsontext import Json

_LOST = frozenset({"result_images", "output_format", "tool_choice"})


class LlamaCpp(ServerKind):
    name = "llama.cpp"
    owned_by = ("llamacpp",)
    programs = ("llama-server",)
    ping_path = "/health"
    paths = (*COMMON_PATHS, *TRANSCRIPTION_PATHS, "/v1/rerank", "/v1/reranking", "/completion", "/infill", "/embedding")
    continuation_fields = {}  # It continues a last assistant message unasked.
    tokenize_field = "content"
    echoes_model = False  # It takes any name, and answers with its own, often a file's path.
    streams_usage_unasked = True  # In its timings. Asking would move them to a chunk that the client never sees.
    plain_usage_covers_all_choices = False
    unsupported_fields = {"/v1/responses": ("conversation",)}
    loses = {
        "/v1/messages": LOST_IN_MESSAGES | _LOST | {"late_system", "thinking_off"},
        "/v1/responses": LOST_IN_RESPONSES | _LOST | AGENTS_TOOLS | {"summarised_reasoning", "stored"},
    }
    ignored_tool_choices = ("function",)
    repeats_continued_text = True
    writes_whole_responses = False
    writes_errors_in_dialect = False
    marks_cut_responses = False
    overflow_wordings = ("exceed_context_size", r"input \(\d+ tokens\) is too large to process")
    # It answers 500 for whatever its parsers and templates throw.
    bad_request_wordings = (
        r"(image|audio|video) input is not supported",
        r"failed to (parse (tools|tool call arguments|messages|grammar)|load image)",
        r"\[json\.exception\.(type_error|out_of_range)|requires --jinja|jinja exception|raise_exception",
    )
    no_such_model_wordings = (r"""model (name=)?('[^']*' |"[^"]*" |\S+ )?(is )?not (found|loaded)""",)

    async def detect(self, probe: Probe) -> bool:
        props = await probe.get("/props")
        return "total_slots" in props or props.get("role") == "router"

    async def discover(self, probe: Probe, models: list[Json]) -> Json:
        status, props = await probe.fetch("/props")
        if status == 401:  # Its list of models is public, but nothing else is.
            probe.pool.note(probe.backend, "it refused the gateway's credentials (401); check its api_key")
        aliases = {name: e["id"] for e in models for name in e.get("aliases") or () if name != e["id"]}
        if props.get("role") != "router":
            return {"aliases": aliases, "slots": least([props.get("total_slots")]), "context": _context(props)}
        states = {entry["id"]: (entry.get("status") or {}).get("value") for entry in models}
        slots, contexts = dict(probe.backend.reported_model_slots), dict(probe.backend.model_contexts)
        for model in (model for model, state in states.items() if state == "loaded"):
            # Without autoload=false, a GET loads the model.
            own = await probe.get(f"/props?model={quote(model, safe='')}&autoload=false")
            slots[model] = least([own.get("total_slots")]) or 1
            if context := _context(own):
                contexts[model] = context
        return {
            "aliases": aliases,
            "on_demand": True,
            "max_models": least([props.get("max_instances")]) or max(len(models), 1),
            "loaded": frozenset(model for model, state in states.items() if state in ("loaded", "loading", "sleeping")),
            "model_slots": slots,
            "model_contexts": contexts,
            "context": least(contexts.values()),
        }

    async def count_tokens(self, probe: Probe, request: Json) -> int | None:
        if (prompt := (await probe.get("/apply-template", request)).get("prompt")) is None:
            return None
        text = {"model": request["model"], "content": prompt, "add_special": True, "parse_special": True}
        return len((await probe.get("/tokenize", text)).get("tokens") or ())

    def reasoning_fields(self, effort: str) -> Json:
        """It ignores `reasoning_effort`, unless that is a variable of the template."""
        level = {} if effort in ("none", "auto") else {"reasoning_effort": effort}
        return {"chat_template_kwargs": template_switch(effort)["chat_template_kwargs"] | level}


def _context(props: Json) -> int | None:
    return least([(props.get("default_generation_settings") or {}).get("n_ctx")])
