"""One OpenAI-compatible gateway in front of your own model servers, built from plugins."""

from llmgate.backend import Backend, State
from llmgate.call import Call, CallNext, Client, Replying
from llmgate.caller import Caller
from llmgate.candidates import Candidates
from llmgate.claim import Claim, Group, Lease
from llmgate.concurrency import fan_out
from llmgate.config import read_toml
from llmgate.errors import BackendError, ConfigError, Failure, GatewayError, NoBackendError, printable
from llmgate.gateway import Gateway
from llmgate.headers import Headers
from llmgate.hookspecs import Stage, hookimpl
from llmgate.intake import read_json
from llmgate.middleware import GatewayMiddleware
from llmgate.options import checked
from llmgate.pool import Pool
from llmgate.record import Attempt, Record, Usage
from llmgate.reply import Reply
from llmgate.routes import Endpoint, ModelRoute
from llmgate.settings import Count, Limits, Seconds
from llmgate.stores import HintStore, Hold, MemoStore, Quota, RateStore, SlotStore
from llmgate.transport import Transport, UpstreamRequest, UpstreamResponse

__version__ = "0.1.0"

__all__ = [
    "Attempt",
    "Backend",
    "BackendError",
    "Call",
    "CallNext",
    "Caller",
    "Candidates",
    "Claim",
    "Client",
    "ConfigError",
    "Count",
    "Endpoint",
    "Failure",
    "Gateway",
    "GatewayError",
    "GatewayMiddleware",
    "Group",
    "Headers",
    "HintStore",
    "Hold",
    "Lease",
    "Limits",
    "MemoStore",
    "ModelRoute",
    "NoBackendError",
    "Pool",
    "Quota",
    "RateStore",
    "Record",
    "Reply",
    "Replying",
    "Seconds",
    "SlotStore",
    "Stage",
    "State",
    "Transport",
    "UpstreamRequest",
    "UpstreamResponse",
    "Usage",
    "__version__",
    "checked",
    "fan_out",
    "hookimpl",
    "printable",
    "read_json",
    "read_toml",
]
