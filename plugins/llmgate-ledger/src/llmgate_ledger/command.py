"""`llmgate ledger`. It works on the database itself, so the gateway need not be running."""

import asyncio
import getpass
import io
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection

from llmgate import ConfigError, Gateway, GatewayError
from llmgate_ledger import adjustments, money, reports, top_ups, verifying, wallets
from llmgate_ledger.adjustments import Adjustment, Kind
from llmgate_ledger.database import Database, UnavailableError
from llmgate_ledger.formats import FORMATS, Table
from llmgate_ledger.names import storable
from llmgate_ledger.plugin import Ledger

_ADMIN = "(command line)"


def command(parser: ArgumentParser) -> Callable[[Namespace], int]:
    """Report usage and balances, confirm top-ups, and make refunds and debits."""
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add(name: str, action: Callable[[Actions], int | None], *, tabular: bool = False) -> ArgumentParser:
        own = actions.add_parser(name, help=action.__doc__, description=action.__doc__)
        own.add_argument("--config", "-c", type=Path, default=Path("llmgate.toml"), help="default: %(default)s")
        if tabular:
            own.add_argument("--format", choices=FORMATS, default="table", help="default: %(default)s")
        own.set_defaults(action=action)
        return own

    usage = add("usage", Actions.usage, tabular=True)
    groups = f"some of {reports.GROUP_NAMES} (default: %(default)s)"
    usage.add_argument("--by", default=reports.DEFAULT_GROUPS, help=groups)
    usage.add_argument("--since", metavar="DAY", help="the first day, in UTC, as in 2026-01-01")
    usage.add_argument("--until", metavar="DAY", help="the last day")
    usage.add_argument("--month", help="only this month, as in 2026-01")
    usage.add_argument("--tag", metavar="NAME=VALUE", action="append", help="only keys with this tag; may be repeated")
    for name in reports.FILTERS:
        usage.add_argument(f"--{name}", metavar="NAME", help=f"only this {name}")
    add("balances", Actions.balances, tabular=True)
    add("pending", Actions.pending, tabular=True)
    add("confirm", Actions.confirm).add_argument("reference")
    add("cancel", Actions.cancel).add_argument("reference")
    credit = add("credit", Actions.credit)
    credit.add_argument("caller")
    credit.add_argument("amount")
    credit.add_argument("--any-name", action="store_true", help="allow a caller that no key is named for")
    refund, debit = add("refund", Actions.refund), add("debit", Actions.debit)
    refund.add_argument("caller", nargs="?", help="not needed with --call")
    refund.add_argument("amount", nargs="?", help="default with --call: all that is left of its charge")
    refund.add_argument("--call", metavar="ID", help="the call to refund")
    debit.add_argument("caller")
    debit.add_argument("amount")
    for own in (refund, debit):
        own.add_argument("--reason", required=True, help="it is kept in the entry")
        own.add_argument("--team", metavar="NAME", help="the team whose spending changes (default: the caller's)")
        own.add_argument("--reference", help="your own id for it; a repeat with the same one changes nothing")
    add("adjustments", Actions.adjustments, tabular=True).add_argument("--caller", metavar="NAME", help="only its own")
    add("verify", Actions.verify)
    return _run


def _run(options: Namespace) -> int:
    gateway = Gateway.from_toml(options.config)
    ledger = next((plugin.instance for plugin in gateway.plugins if isinstance(plugin.instance, Ledger)), None)
    if ledger is None:
        raise ConfigError(f'{options.config} has no ledger. Add [[plugins]] with use = "ledger".')
    try:
        with closing(ledger.store(gateway.directory)) as store:
            if store.spool.path.exists():
                store.post()
            elif options.action is not Actions.credit and (missing := ledger.missing_file(gateway.directory)):
                raise UnavailableError(f"there is no ledger at {missing}. The gateway makes it when it first runs.")
            return options.action(Actions(options, gateway, ledger, store.database)) or 0
    except GatewayError as error:
        raise ConfigError(str(error)) from None
    except UnavailableError as error:
        print(f"llmgate: {error}", file=sys.stderr)
        return 1


def _operator() -> str:
    try:
        return storable(f"{getpass.getuser()} {_ADMIN}")
    except (KeyError, OSError):  # A container's user may have no name.
        return _ADMIN


class Actions:
    """One run of the command. Each public method is an action, and its docstring is the help."""

    def __init__(self, options: Namespace, gateway: Gateway, ledger: Ledger, database: Database) -> None:
        self._options = options
        self._gateway = gateway
        self._ledger = ledger
        self._database = database

    def usage(self) -> None:
        """Add up calls, tokens and cost."""
        report = reports.ReportQuery.parse(vars(self._options), self._options.tag or ())
        with self._database.reading() as connection:
            self._print(reports.usage(connection, report))

    def balances(self) -> None:
        """List each caller's balance, and what is left of its budgets."""
        listed = asyncio.run(self._gateway.callers())
        with self._database.reading() as connection:
            self._print(wallets.balances(connection, self._ledger.policies, listed))

    def pending(self) -> None:
        """List the top-ups that await confirmation."""
        with self._database.reading() as connection:
            described = [top_up.describe(self._ledger.pricing.currency) for top_up in top_ups.pending(connection)]
        names, figures = ["reference", "caller"], ["opened", "amount"]
        self._print(Table(names, figures, ([fields[name] for name in names + figures] for fields in described)))

    def confirm(self) -> None:
        """Credit a top-up. Repeating this credits nothing more."""
        self._change_top_up(lambda connection: top_ups.confirm(connection, self._options.reference, _ADMIN))

    def cancel(self) -> None:
        """Close a top-up without crediting it."""
        self._change_top_up(lambda connection: top_ups.cancel(connection, self._options.reference, _ADMIN))

    def credit(self) -> None:
        """Open a top-up for a caller, and confirm it."""
        caller = self._options.caller
        amount = money.parse(self._options.amount, "amount", largest=self._ledger.largest_top_up)
        # An entry cannot be taken back, so a misspelt name must not get one.
        known = {listed.name for listed in asyncio.run(self._gateway.callers())}
        if known and caller not in known and not self._options.any_name:
            raise ConfigError(f"no key is named {caller!r}. If a host's own login gives that name, add --any-name.")
        self._change_top_up(lambda connection: top_ups.credit(connection, storable(caller), amount, _ADMIN))

    def refund(self) -> None:
        """Give back a call's charge, or part of what a caller has spent this month."""
        options = self._options
        if options.call and options.amount is None and re.fullmatch(r"[\d.]+", options.caller or ""):
            options.caller, options.amount = None, options.caller
        self._adjust("refund")

    def debit(self) -> None:
        """Charge a caller for something other than a call."""
        self._adjust("debit")

    def adjustments(self) -> None:
        """List the refunds and debits."""
        with self._database.reading() as connection:
            self._print(adjustments.listing(connection, self._options.caller))

    def verify(self) -> int:
        """Check that every total equals the sum of its entries."""
        with self._database.reading() as connection:
            found = list(verifying.discrepancies(connection))
        print("\n".join(found) or "Every total equals the sum of its entries.")
        return 1 if found else 0

    def _print(self, table: Table) -> None:
        if self._options.format != "table" and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")  # A program reads these, whatever the terminal uses.
        FORMATS[self._options.format].write(table, self._ledger.pricing.currency, sys.stdout)

    def _adjust(self, kind: Kind) -> None:
        asked = Adjustment.parse(kind, {name: getattr(self._options, name) for name in adjustments.FIELDS[kind]})
        listed = asyncio.run(self._gateway.callers(asked.caller)) if asked.caller else []
        with self._database.writing() as connection:
            entry, is_new = adjustments.make(connection, asked, _operator(), listed)
        what = f"{kind.capitalize()} {entry['id']} of {entry['amount']} {self._ledger.pricing.currency}"
        whose = entry["caller"] + (f" in the team {entry['team']}" if entry["team"] else "")
        print(f"{what} for {whose} {'is recorded' if is_new else 'was recorded before, so nothing changed'}.")

    def _change_top_up(self, change: Callable[[Connection], top_ups.TopUp]) -> None:
        with self._database.writing() as connection:
            top_up = change(connection)
        amount = self._ledger.pricing.show(top_up.amount)
        print(f"Top-up {top_up.reference} of {amount} for {top_up.caller} is {top_up.status}.")
