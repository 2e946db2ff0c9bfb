"""Socket options that the direct and httpx transports share."""

import socket
import ssl
from pathlib import Path

from llmgate.errors import ConfigError

# Finds a server that vanished without a word in about half a minute, however long its answer may take.
KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 3))
    if hasattr(socket, name)
]


def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ConfigError(f"ca_file {str(ca_file)!r} cannot be read as PEM certificates: {error.strerror}.") from None
