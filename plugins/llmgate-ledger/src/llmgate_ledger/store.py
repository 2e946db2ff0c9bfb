"""The database and the spool together. An entry leaves the spool only once the database has it."""

import logging
from collections.abc import Sequence

from llmgate import ConfigError
from llmgate_ledger import posting
from llmgate_ledger.database import Database, UnavailableError
from llmgate_ledger.entries import Entry
from llmgate_ledger.spool import Spool

logger = logging.getLogger("llmgate.ledger")

_BATCH = 500


class Store:
    """Every method blocks. One thread may `append` while another runs `post`."""

    def __init__(self, database: Database, spool: Spool) -> None:
        self.database = database
        self.spool = spool
        self.posted = 0
        self.in_memory: list[Entry] = []
        """What the spool could not take, as on a full disk."""

    def append(self, entries: Sequence[Entry]) -> None:
        try:
            self.spool.append(entries)
        except (UnavailableError, ConfigError) as error:
            if not self.in_memory:
                logger.error("Entries wait in memory, because %s", error)
            self.in_memory.extend(entries)

    def post(self) -> None:
        """Posts what any worker of this machine has appended so far, even one that has died."""
        while entries := self.in_memory[:_BATCH]:
            self._post(entries)
            del self.in_memory[: len(entries)]
        while numbered := self.spool.oldest(_BATCH):
            try:
                self._post(list(numbered.values()))
            except (UnavailableError, ConfigError):
                self.spool.sync()
                raise
            self.spool.remove_up_to(max(numbered))
            if len(numbered) < _BATCH:
                break

    def close(self, unspooled: Sequence[Entry] = ()) -> None:
        try:
            if left := [*self.in_memory, *unspooled]:
                self.spool.append(left)
        except (UnavailableError, ConfigError) as error:
            logger.error("%d entries are lost, because %s", len(left), error)
        finally:
            self.spool.close()
            self.database.close()

    def _post(self, entries: Sequence[Entry]) -> None:
        with self.database.writing() as connection:
            new = posting.post(connection, entries)
        self.posted += new
