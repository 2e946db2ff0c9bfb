"""How names that other parties chose are stored."""

import hashlib
import re

LONGEST_NAME = 400
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def storable(name: str) -> str:
    """A name that every database can index, and that holds no terminal escape. A digest keeps changed names apart."""
    if len(name) <= LONGEST_NAME and not _UNSAFE.search(name):
        return name
    escaped = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], name[:LONGEST_NAME])
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{escaped[: LONGEST_NAME - 17]}~{digest}"
