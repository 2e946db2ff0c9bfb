"""One OpenAI-compatible gateway in front of your own model servers, built from plugins."""

from llmgate.backends.backend import Backend, State, without_overflow
from llmgate.backends.kinds.base import ServerKind
from llmgate.backends.load import Load
from llmgate.backends.pool import Pool
from llmgate.backends.probe import Probe
from llmgate.call import Call, Caller, CallNext, Client, Replying
from llmgate.claim import Claim, Group, Lease, Prediction, Prefixes
from llmgate.concurrency import Once, backoff, fan_out
from llmgate.config.file import read_toml
from llmgate.config.globs import matches, matching
from llmgate.config.settings import Count, Limits, Seconds, Team
from llmgate.config.validation import checked
from llmgate.errors import BackendError, ConfigError, Failure, GatewayError, NoBackendError, Retry, invalid, printable
from llmgate.gateway import Gateway
from llmgate.headers import Headers
from llmgate.hooks.candidates import Candidates
from llmgate.hooks.specs import Stage, hookimpl
from llmgate.protocol.blocks import Block
from llmgate.protocol.messages import Message
from llmgate.record import Attempt, Record, Usage, Wait
from llmgate.reply import Reply
from llmgate.routes import Endpoint, ModelRoute
from llmgate.server.middleware import GatewayMiddleware
from llmgate.server.request import read_json
from llmgate.stores import Broadcast, HintStore, History, HistoryStore, Hold, MemoStore, Quota, RateStore, SlotStore
from llmgate.stores.memory import LocalMemos
from llmgate.upstream.transports.base import Transport, UpstreamRequest, UpstreamResponse

__version__ = "0.1.0"

__all__ = [
    "Attempt", "Backend", "BackendError", "Block", "Broadcast", "Call", "CallNext", "Caller", "Candidates", "Claim",
    "Client", "ConfigError", "Count", "Endpoint", "Failure", "Gateway", "GatewayError", "GatewayMiddleware", "Group",
    "Headers", "HintStore", "History", "HistoryStore", "Hold", "Lease", "Limits", "Load", "LocalMemos", "MemoStore",
    "Message", "ModelRoute", "NoBackendError", "Once", "Pool", "Prediction", "Prefixes", "Probe", "Quota", "RateStore",
    "Record", "Reply", "Replying", "Retry", "Seconds", "ServerKind", "SlotStore", "Stage", "State", "Team", "Transport",
    "UpstreamRequest", "UpstreamResponse", "Usage", "Wait", "__version__", "backoff", "checked", "fan_out", "hookimpl",
    "invalid", "matches", "matching", "printable", "read_json", "read_toml", "without_overflow",
]  # fmt: skip
