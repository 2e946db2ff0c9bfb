import hashlib
import json
import secrets
from argparse import ArgumentParser, Namespace

from llmgate.cli.common import Run


def command(parser: ArgumentParser) -> Run:
    """Make an API key, and the lines that admit it."""
    parser.add_argument("name", nargs="?", default="me", help="the caller's name (default: me)")
    parser.add_argument("--admin", action="store_true", help="let it use the admin routes")
    return _run


def _run(options: Namespace) -> None:
    key = f"lg-{secrets.token_urlsafe(32)}"
    digest = hashlib.sha256(key.encode()).hexdigest()
    name = json.dumps(options.name, ensure_ascii=False)
    print(f"Give this key to the caller. It is not stored, and cannot be shown again:\n\n  {key}\n")
    print("Add its hash to llmgate.toml (to `keys`, if `auth` is already listed):\n")
    print('[[plugins]]\nuse = "auth"')
    print(f'keys = [{{ name = {name}, key = "sha256:{digest}"{", admin = true" * options.admin} }}]')
