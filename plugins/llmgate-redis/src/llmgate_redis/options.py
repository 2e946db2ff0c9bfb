from typing import Literal

from msgspec import Struct

from llmgate_redis.server import Server

FORMAT_VERSION = 1


class Options(Struct, frozen=True, eq=False):
    server: Server
    namespace: str
    lease_seconds: float
    timeout: float
    on_outage: Literal["share", "refuse"]

    @property
    def key_prefix(self) -> str:
        return f"{self.namespace}:{FORMAT_VERSION}:"

    @property
    def channel_prefix(self) -> str:
        """A server's databases have their own keys, but share its channels."""
        return f"{self.key_prefix}{self.server.database}:"

    @property
    def renew_seconds(self) -> float:
        return min(self.lease_seconds / 5, 1)
