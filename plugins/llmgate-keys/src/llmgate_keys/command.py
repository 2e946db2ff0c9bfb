"""`llmgate keys`. It works on the database itself, so the gateway need not be running."""

import getpass
import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, get_args

from sqlalchemy import ColumnElement, Table

from llmgate import ConfigError, Gateway, GatewayError, printable
from llmgate_keys import forms, reading, writing
from llmgate_keys.database import Database, UnavailableError
from llmgate_keys.plugin import Keys
from llmgate_keys.records import Actor, Change, Key, Role
from llmgate_keys.tables import changes, keys

_KEY_COLUMNS = ("id", "name", "team", "role", "status", "personal", "expires_at", "label")
_CHANGE_COLUMNS = ("number", "at", "actor", "action", "key_id", "name", "details")


def command(parser: ArgumentParser) -> Callable[[Namespace], int]:
    """Create, list, rotate, expire and revoke API keys."""
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add(name: str, action: Callable[[Actions], None]) -> ArgumentParser:
        own = actions.add_parser(name, help=action.__doc__, description=action.__doc__)
        own.add_argument("--config", "-c", type=Path, default=Path("llmgate.toml"), help="default: %(default)s")
        own.add_argument("--json", action="store_true", help="print JSON")
        own.set_defaults(action=action)
        return own

    create = add("create", Actions.create)
    create.add_argument("name", help="the caller's name")
    create.add_argument("--team")
    create.add_argument("--role", choices=get_args(Role), help="default: user")
    create.add_argument("--label", help="what the key is for")
    create.add_argument("--model", action="append", dest="models", metavar="GLOB", help="may be repeated; default: all")
    create.add_argument("--tag", action="append", type=_pair, default=[], metavar="NAME=VALUE", help="may be repeated")
    create.add_argument("--limit", action="append", type=_limit, default=[], metavar="NAME=N", help="may be repeated")
    create.add_argument("--weight", type=float)
    create.add_argument("--priority", type=int)
    create.add_argument("--monthly-budget", metavar="AMOUNT")
    _add_expiry(create, required=False)

    listing = add("list", Actions.list_keys)
    listing.add_argument("--name", help="only this caller's")
    listing.add_argument("--team", help="only this team's")
    listing.add_argument("--all", action="store_true", help="expired and revoked keys too")

    rotate = add("rotate", Actions.rotate)
    rotate.add_argument("id")
    rotate.add_argument("--overlap", default="0", metavar="TIME", help="how long the old one works; default: 0")

    expire = add("expire", Actions.expire)
    expire.add_argument("id")
    _add_expiry(expire, required=True)

    which = add("revoke", Actions.revoke).add_mutually_exclusive_group(required=True)
    which.add_argument("id", nargs="?")
    which.add_argument("--name", help="every key of this caller")

    log = add("changes", Actions.list_changes)
    log.add_argument("--name", help="only those to this caller's keys")
    log.add_argument("--key-id", metavar="ID", help="only those to this key")
    return _run


def _add_expiry(parser: ArgumentParser, *, required: bool) -> None:
    when = parser.add_mutually_exclusive_group(required=required)
    when.add_argument("--expires-in", metavar="TIME", help="as in 90s, 15m, 12h or 30d")
    when.add_argument("--expires-at", metavar="MOMENT", help="as in 2030-01-01T00:00:00Z")
    when.add_argument("--never", action="store_true", help="it does not expire")


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError("write it as NAME=VALUE")
    return name, value


def _limit(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if not value.isdecimal():
        raise ArgumentTypeError("write it as in calls_per_minute=60")
    return name, int(value)


def _run(options: Namespace) -> int:
    gateway = Gateway.from_toml(options.config)
    plugin = next((plugin.instance for plugin in gateway.plugins if isinstance(plugin.instance, Keys)), None)
    if plugin is None:
        raise ConfigError(f'{options.config} does not list the plugin. Add [[plugins]] with use = "keys".')
    try:
        with closing(plugin.database(gateway.directory)) as database:
            if options.action is not Actions.create and not database.exists():
                place = database.file or database.location
                raise UnavailableError(f"there is no key database at {place}. `llmgate keys create` makes it.")
            options.action(Actions(options, gateway, database))
    except GatewayError as error:
        raise ConfigError(error.message) from None
    except UnavailableError as error:
        print(f"llmgate: {error}", file=sys.stderr)
        return 1
    return 0


class Actions:
    """One run of the command. Each public method is an action, and its docstring is the help."""

    def __init__(self, options: Namespace, gateway: Gateway, database: Database) -> None:
        self._options = options
        self._gateway = gateway
        self._database = database
        try:
            self._actor = Actor(f"{getpass.getuser()} (command line)")
        except (KeyError, OSError):  # A container's user may have no name.
            self._actor = Actor("(command line)")

    def create(self) -> None:
        """Make a key, and print it once."""
        fields = self._given(forms.NewKey.__struct_fields__)
        fields |= {"tags": dict(self._options.tag), "limits": dict(self._options.limit)}
        grant = forms.parse(fields, forms.NewKey).grant()
        forms.check_grant(grant, enforces_budgets=self._gateway.enforces_budgets)
        with self._database.writing() as connection:
            issued = writing.create(connection, self._actor, grant)
        self._print_secret(*issued)

    def list_keys(self) -> None:
        """List the active keys, the newest first."""
        conditions = self._filters(keys, "name", "team") + ([] if self._options.all else [reading.is_active()])
        with self._database.reading() as connection:
            found = reading.find_keys(connection, *conditions)
        self._print(found, _KEY_COLUMNS)

    def rotate(self) -> None:
        """Give a key a new secret, and print it once."""
        overlap = forms.seconds(self._options.overlap, "overlap")
        with self._database.writing() as connection:
            issued = writing.rotate(connection, self._actor, self._options.id, overlap)
        self._print_secret(*issued)

    def expire(self) -> None:
        """Set when a key expires."""
        moment = forms.parse(self._given(forms.Expiry.__struct_fields__), forms.Expiry).moment()
        with self._database.writing() as connection:
            key = writing.expire(connection, self._actor, self._options.id, moment)
        self._print([key], _KEY_COLUMNS)

    def revoke(self) -> None:
        """End a key for good, or all of a caller's keys."""
        with self._database.writing() as connection:
            if self._options.id is None:
                revoked = writing.revoke_all(connection, self._actor, forms.text(self._options.name, "name"))
            else:
                revoked = [writing.revoke(connection, self._actor, reading.get_key(connection, self._options.id))]
        self._print(revoked, _KEY_COLUMNS)

    def list_changes(self) -> None:
        """List who changed which key, the newest first."""
        with self._database.reading() as connection:
            found = reading.find_changes(connection, *self._filters(changes, "name", "key_id"))
        self._print(found, _CHANGE_COLUMNS)

    def _given(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self._options, name, None)) is not None}

    def _filters(self, table: Table, *columns: str) -> list[ColumnElement[bool]]:
        return [table.c[name] == forms.text(value, name) for name, value in self._given(columns).items()]

    def _print_secret(self, key: Key, secret: str) -> None:
        if self._options.json:
            print(json.dumps({"id": key.id, "key": secret} | key.shown()))
        else:
            print(f"Key {key.id} of {key.name}. Copy it now, since it is not shown again.", file=sys.stderr)
            print(secret)

    def _print(self, found: Sequence[Key | Change], columns: Sequence[str]) -> None:
        shown = [one.shown() for one in found]
        if self._options.json:
            print(json.dumps(shown))
            return
        rows = [list(columns), *([_cell(fields[name]) for name in columns] for fields in shown)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())


def _cell(value: object) -> str:
    if value in (None, "", {}):
        return "-"
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
