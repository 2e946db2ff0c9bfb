from urllib.parse import quote

from llmgate.backends.kinds.base import ServerKind
from llmgate.backends.probe import Probe, entries, least
from llmgate.protocol.jsontext import Json
from llmgate.routes import ModelRoute

_COUNTED = ("model", "system", "messages", "tools", "tool_choice", "thinking", "output_config")


class Anthropic(ServerKind):
    name = "anthropic"
    hosts = ("api.anthropic.com",)
    key_header = "x-api-key"
    default_headers = {"anthropic-version": "2023-06-01"}
    hosted = True
    paths = ("/v1/messages",)
    ignored_fields = ("n",)
    signs_thinking = True
    overflow_wordings = ("input length and `max_tokens` exceed context limit",)
    account_wordings = ("billing_error",)

    def has_route(self, route: ModelRoute) -> bool:
        """Not a plugin's route to chat either. Anthropic's own chat route has no caching, and ignores formats."""
        return super().has_route(route) and (route.upstream is None or route.upstream in self.paths)

    async def discover(self, probe: Probe, models: list[Json]) -> Json:
        def after(page: Json) -> str | None:
            return f"&after_id={quote(str(page.get('last_id')))}" if page.get("has_more") else None

        listed = [
            entry for page in await probe.pages("/v1/models?limit=1000", after) for entry in entries(page, "data")
        ]
        sizes = {str(entry.get("id")): least([entry.get("max_input_tokens")]) for entry in listed or models}
        return {"models": {name: name for name in sizes}, "model_contexts": {k: v for k, v in sizes.items() if v}}

    async def count_tokens(self, probe: Probe, request: Json) -> int | None:
        counted = {name: request[name] for name in _COUNTED if name in request}
        return least([(await probe.get("/v1/messages/count_tokens", counted)).get("input_tokens")])
