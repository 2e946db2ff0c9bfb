"""Sorts what a backend said, or what its socket did, into the rows of the failure table."""

import errno
import re
import socket
import ssl
import time
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from llmgate.errors import BackendError, Failure, Retry
from llmgate.protocol import jsontext

_OUR_FAULT = {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM}
_PROXY_SAYS_REFUSED = re.compile(rb"connection[_ ]refused|ERR_CONNECT_FAIL 111", re.IGNORECASE)
_LONGEST_MESSAGE = 2000
_ADDRESS = re.compile(r"://|\d\.\d+\.\d+\.\d|:\d{2,5}\b")
# What web frameworks say of a path that they do not have. Any other 404 is about a model, or a stored object.
_NO_SUCH_PATH = re.compile(
    r"(404:? )?(page |file |resource )?not found\.?$|it answered|unexpected endpoint|(invalid|unknown request) url"
    r"|(route|cannot) (get|post)\b",
    re.IGNORECASE,
)
_STATUS_OF_TYPE = {"overloaded_error": 503, "rate_limit_error": 429, "invalid_request_error": 400}


class Wordings(NamedTuple):
    """How servers word the errors that a status alone does not tell apart."""

    overflow: re.Pattern[str]
    no_such_model: re.Pattern[str]
    no_such_object: re.Pattern[str]
    account: re.Pattern[str]
    bad_request: re.Pattern[str]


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
    status: int, headers: dict[bytes, bytes], body: bytes, wordings: Wordings, sent: bytes, *, proxied: bool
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
    if isinstance(said, dict | list | str):
        # The client gets only an object as it is, since SDKs look for the message in nothing else.
        error = _classify(status, said, body if isinstance(said, dict) else None, wordings, sent)
    else:
        # A proxy's page, or its report of a failed connection, may name addresses.
        text = body.decode(errors="replace").strip()
        shown = text and "<" not in text and not (status >= 500 and _ADDRESS.search(text))
        error = _classify(status, text if shown else None, None, wordings, sent)
        if not shown and status >= 500:
            error.withheld = text[:_LONGEST_MESSAGE]
    error.retry_after = _retry_after(headers)
    return error


def reported_failure(said: Any, wordings: Wordings) -> BackendError:
    """For an error inside an answer whose status was 200."""
    fields, message = _unwrapped(said)
    status = _STATUS_OF_TYPE.get(str(fields.get("type")), 404 if _NO_SUCH_PATH.match(message) else 502)
    code = fields.get("code")
    return _classify(code if type(code) is int and 400 <= code < 600 else status, said, None, wordings)


def _unwrapped(said: Any) -> tuple[dict[str, Any], str]:
    """The innermost object of an error, and its message. Gemini wraps it in a list, and FastAPI in `detail`."""
    fields: dict[str, Any] = {}
    for _ in range(5):
        if isinstance(said, list) and said:
            said = said[0]
        elif isinstance(said, dict):
            fields = said
            inner = (said.get(key) for key in ("message", "error", "detail", "msg", "errors", "Message", "title"))
            said = said["error"] if isinstance(said.get("error"), dict) else next(filter(None, inner), None)
    place = ".".join(map(str, fields["loc"])) + ": " if isinstance(fields.get("loc"), list) else ""
    return fields, f"{place}{said}"[:_LONGEST_MESSAGE] if said else ""


def _classify(status: int, said: Any, body: bytes | None, wordings: Wordings, sent: bytes = b"") -> BackendError:
    fields, message = _unwrapped(said)
    message, summary = message or f"it answered {status}", f"it answered {status}"
    code = fields["code"] if isinstance(fields.get("code"), str) else None
    words = f"{fields.get('type')} {code} {message}"
    bad_request = wordings.bad_request.search(words)
    # Its own words are left out of these two, since they may quote our key or name our account.
    if status in (401, 402):
        return BackendError(Failure.MISCONFIGURED, f"it refused the gateway's credentials ({status})")
    # An error may quote the prompt, whose words say nothing of our account.
    account = next((found for found in wordings.account.finditer(words) if found[0].encode() not in sent), None)
    if (account and status < 500) or (status == 403 and not bad_request):
        cause = f": {account[0].lower()}" if account else ""
        return BackendError(Failure.MISCONFIGURED, f"it refused the gateway's account ({status}{cause})")
    if status in (405, 501) or (status == 404 and _NO_SUCH_PATH.match(message)):
        summary = f"it has no such route ({status})"
        error = BackendError(Failure.NO_ROUTE, f"{summary}: {message}", code="route_not_found")
    elif (status == 404 and not (bad_request or wordings.no_such_object.search(message))) or (
        status == 400 and wordings.no_such_model.search(message)
    ):
        summary = f"it has no such model ({status})"
        error = BackendError(Failure.MISCONFIGURED, f"{summary}: {message}")
    elif status == 408:
        error = BackendError(Failure.MISCONFIGURED, message)
    elif status in (429, 503, 529):
        error = BackendError(Failure.BUSY, message, status=status, code=code, body=body)
    elif wordings.overflow.search(words):
        summary, status = "the prompt is too long for its context", status if status < 500 else 400
        error = BackendError(Failure.OVERFLOW, message, status=status, code="context_length_exceeded", body=body)
    elif status >= 500 and bad_request:  # Another server may have what this one lacks, such as a model that sees.
        error = BackendError(Failure.REJECTED, message, code=code, retry=Retry.OTHER_BACKEND | Retry.OTHER_MODEL)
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
