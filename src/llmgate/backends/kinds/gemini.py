from urllib.parse import quote

from llmgate.backends.kinds.base import ServerKind
from llmgate.backends.probe import Probe, entries, least
from llmgate.protocol.jsontext import Json

_PREFIX = "models/"


class Gemini(ServerKind):
    """Gemini's OpenAI-compatible endpoint."""

    name = "gemini"
    hosts = ("generativelanguage.googleapis.com",)
    base_path = "/v1beta/openai"
    hosted = True
    paths = ("/v1/chat/completions", "/v1/embeddings", "/v1/images/generations")
    # Google's own value for a call that Gemini did not make, which would otherwise be refused.
    unsigned_call = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
    streams_tool_calls_well = False
    refuses_two_caps = True
    no_such_model_wordings = ("is not found for api version",)
    account_wordings = ("prepayment credits are depleted",)

    async def discover(self, probe: Probe, models: list[Json]) -> Json:
        """Only its own API gives context sizes, and that takes the key in another header."""

        def after(page: Json) -> str | None:
            return f"&pageToken={quote(str(token))}" if (token := page.get("nextPageToken")) else None

        pages = await probe.pages("/../models?pageSize=1000", after, key_header="x-goog-api-key")
        listed = [entry for page in pages for entry in entries(page, "models")]
        sizes = {str(e.get("name")).removeprefix(_PREFIX): least([e.get("inputTokenLimit")]) for e in listed}
        names = [*(entry["id"].removeprefix(_PREFIX) for entry in models), *sizes]
        return {
            "models": {name: name for name in names},
            "aliases": {_PREFIX + name: name for name in names},
            "model_contexts": {name: size for name, size in sizes.items() if size},
        }
