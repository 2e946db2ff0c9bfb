"""Where the database is. Only this module looks at the URL's password, and it lets none of it out."""

import hashlib
from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from llmgate import ConfigError

_FORMS = "`url` must be like sqlite:///ledger.db or postgresql://user:password@host/database"
_POSTGRESQL = ("postgres", "postgresql", "postgresql+psycopg")
_PLACE_KEYS = ("host", "port", "dbname", "service", "options")


class Location:
    def __init__(self, text: str) -> None:
        try:
            url = make_url(text.strip())
        except (ArgumentError, ValueError):
            raise ConfigError(f"{_FORMS}.") from None
        self.is_sqlite = url.drivername == "sqlite"
        if self.is_sqlite:
            if url.database in (None, "", ":memory:") or url.host or url.username or url.query:
                raise ConfigError(f"{_FORMS}. SQLite needs a file's path, after three slashes.")
        elif url.drivername not in _POSTGRESQL:
            raise ConfigError(f"{_FORMS}.")
        elif text.count("@") > 1 or "@" in (url.database or ""):
            # Part of the password would pass for the host, which errors do show.
            raise ConfigError("`url` is ambiguous. In a user's name or a password, write @ as %40 and / as %2F.")
        self._url = url if self.is_sqlite else url.set(drivername="postgresql+psycopg")
        given = [url.password, *(value for key, value in url.query.items() if "password" in key)]
        self._secrets = [secret for secret in given if isinstance(secret, str) and secret]

    def __str__(self) -> str:
        url = self._url
        return str(URL.create(url.get_backend_name(), host=url.host, port=url.port, database=url.database))

    def url(self, directory: Path) -> URL:
        if not self.is_sqlite:
            return self._url
        return self._url.set(database=str(directory / Path(self._url.database or "").expanduser()))

    def spool_name(self) -> str:
        """Its own, so that two configurations in one folder never post each other's entries."""
        place = [str(self), *(str(self._url.query.get(key, "")) for key in _PLACE_KEYS)]
        return f"ledger-spool-{hashlib.sha256(' '.join(place).encode()).hexdigest()[:8]}.db"

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text
