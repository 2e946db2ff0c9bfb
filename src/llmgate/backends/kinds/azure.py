from llmgate.backends.kinds.base import ServerKind
from llmgate.backends.kinds.openai import OpenAI
from llmgate.backends.probe import Probe, entries
from llmgate.errors import BackendError, Failure
from llmgate.protocol.jsontext import Json

# Later versions have no such route.
_DEPLOYMENTS = "/deployments?api-version=2023-03-15-preview"


class Azure(ServerKind):
    """Azure OpenAI's v1 API. A request names a deployment, and /v1/models lists only what could be deployed."""

    name = "azure"
    hosts = ("*.openai.azure.com",)
    base_path = "/openai/v1"
    key_header = "api-key"
    hosted = True
    paths = OpenAI.paths
    stores_responses = True
    refuses_two_caps = True
    refuses_cap_past_context = True
    no_such_model_wordings = ("deployment for this resource does not exist",)
    account_wordings = ("invalid subscription key",)
    bad_request_wordings = ("content management policy|responsibleaipolicyviolation",)

    async def discover(self, probe: Probe, models: list[Json]) -> Json:
        if "models" in probe.backend.stated:
            return {}
        if "data" not in (listed := await probe.get(_DEPLOYMENTS)):
            raise BackendError(Failure.MISCONFIGURED, "it does not list its deployments; name them in `models`")
        ready = [str(e.get("id")) for e in entries(listed, "data") if e.get("status", "succeeded") == "succeeded"]
        return {"models": {name: name for name in ready}}
