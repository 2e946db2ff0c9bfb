"""Sorts what a backend said, or what its socket did, into the rows of the failure table."""

import errno
import re
import socket
import ssl
import time
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from llmgate.errors import BackendError, Failure
from llmgate.protocol import jsontext

_OUR_FAULT = {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM}
_PROXY_SAYS_REFUSED = re.compile(rb"connection[_ ]refused|ERR_CONNECT_FAIL 111", re.IGNORECASE)
_LONGEST_MESSAGE = 2000


class Wordings(NamedTuple):
    """How servers word the errors that a status alone does not tell apart."""

    overflow: re.Pattern[str]
    no_such_model: re.Pattern[str]
    no_such_object: re.Pattern[str]


def connect_failure(error: BaseException) -> BackendError:
    """The error's own text is left out: it names the address."""
    if isinstance(error, socket.gaierror):
        return BackendError(Failure.PATH, "its host name could not be resolved")
    if isinstance(error, ssl.SSLCertVerificationError):
        return BackendError(Failure.PATH, "its TLS certificate is not trusted for its name (see ca_file)")
    if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
        return BackendError(Failure.PATH, "the TLS handshake failed")
    if isinstance(error, OSError) and error.errno in _OUR_FAULT:
        return BackendError(Failure.PATH, f"the gateway could not open a socket ({errno.errorcode[error.errno]})")
    if isinstance(error, TimeoutError):
        return BackendError(Failure.UNREACHABLE, "no connection was made in time (timeouts.connect)")
    return BackendError(Failure.UNREACHABLE, "the connection was refused, or the server is unreachable")


def died() -> BackendError:
    return BackendError(Failure.DIED, "the connection closed before the answer was complete")


def silent() -> BackendError:
    return BackendError(Failure.TIMEOUT, "it was silent for too long")


def proxy_says_refused(headers: dict[bytes, bytes], text: bytes = b"") -> bool:
    said = b" ".join((headers.get(b"proxy-status", b""), headers.get(b"x-squid-error", b""), text[:4096]))
    return bool(_PROXY_SAYS_REFUSED.search(said))


def status_failure(
    status: int, headers: dict[bytes, bytes], body: bytes, wordings: Wordings, *, proxied: bool
) -> BackendError:
    """For an answer whose status is not 2xx."""
    try:
        said = jsontext.loads(body)
    except ValueError:
        said = None
    if status >= 500 and proxy_says_refused(headers, body if proxied and said is None else b""):
        return BackendError(Failure.UNREACHABLE, "a proxy reports that it refused the connection")
    marked = b"x-squid-error" in headers or b"error=" in headers.get(b"proxy-status", b"")
    if proxied and (marked or status in (407, 502, 504)):
        return BackendError(Failure.PATH, f"the proxy answered {status}")
    if 300 <= status < 400:
        return BackendError(Failure.MISCONFIGURED, f"it redirected ({status}), and redirects are not followed")
    if isinstance(said, dict):
        error = _classify(status, said.get("error") or said, body, wordings)
    else:
        # Anything but a short line of text is some proxy's page, which may name addresses.
        text = body.decode(errors="replace").strip()
        shown = status < 500 and 0 < len(text) < 200 and "<" not in text
        error = _classify(status, text if shown else None, None, wordings)
    error.retry_after = _retry_after(headers)
    return error


def reported_failure(said: Any, wordings: Wordings) -> BackendError:
    """For an error inside an answer whose status was 200."""
    code = said.get("code") if isinstance(said, dict) else None
    kind = said.get("type") if isinstance(said, dict) else None
    status = {"overloaded_error": 503, "rate_limit_error": 429, "invalid_request_error": 400}.get(str(kind), 502)
    return _classify(code if type(code) is int and 400 <= code < 600 else status, said, None, wordings)


def _classify(status: int, said: Any, body: bytes | None, wordings: Wordings) -> BackendError:
    fields = said if isinstance(said, dict) else {"message": said}
    message = str(fields.get("message") or fields.get("detail") or f"it answered {status}")[:_LONGEST_MESSAGE]
    code = fields["code"] if isinstance(fields.get("code"), str) else None
    summary = f"it answered {status}"
    if status in (401, 402):
        # Its own words may quote our key.
        return BackendError(Failure.MISCONFIGURED, f"it refused the gateway's credentials ({status})")
    no_route = status == 404 and not wordings.no_such_object.search(message)
    if no_route or (status == 400 and wordings.no_such_model.search(message)):
        summary = f"it has no such model or route ({status})"
        error = BackendError(Failure.MISCONFIGURED, f"{summary}: {message}")
    elif status == 408:
        error = BackendError(Failure.MISCONFIGURED, message)
    elif status in (429, 503, 529):
        error = BackendError(Failure.BUSY, message, status=status, code=code, body=body)
    elif wordings.overflow.search(f"{fields.get('type')} {code} {message}"):
        summary = "the prompt is too long for its context"
        error = BackendError(Failure.OVERFLOW, message, status=status, code="context_length_exceeded", body=body)
    else:
        failure = Failure.SERVER if status >= 500 else Failure.REJECTED
        error = BackendError(failure, message, status=status, code=code, body=body)
    error.summary = summary
    return error


def _retry_after(headers: dict[bytes, bytes]) -> float | None:
    for name, unit in ((b"retry-after-ms", 0.001), (b"retry-after", 1)):
        if name in headers:
            value = headers[name].decode("latin-1")
            try:
                seconds = float(value) * unit
            except ValueError:
                try:
                    seconds = parsedate_to_datetime(value).timestamp() - time.time()
                except ValueError:
                    continue
            return min(seconds, 3600) if seconds > 0 else 0
    return None
