"""Where the database is. Only this module looks at the URL's password, and it lets none of it out."""

from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from llmgate import ConfigError

_FORMS = "`url` must be like sqlite:///keys.db or postgresql://user:password@host/database"
_POSTGRESQL = ("postgres", "postgresql", "postgresql+psycopg")


class Location:
    def __init__(self, text: str) -> None:
        try:
            url = make_url(text.strip())
        except (ArgumentError, ValueError):
            raise ConfigError(f"{_FORMS}.") from None
        self._is_sqlite = url.drivername == "sqlite"
        if self._is_sqlite:
            if url.database in (None, "", ":memory:") or url.host or url.username or url.query:
                raise ConfigError(f"{_FORMS}. SQLite needs a file's path, after three slashes.")
        elif url.drivername not in _POSTGRESQL:
            raise ConfigError(f"{_FORMS}.")
        elif text.count("@") > 1 or "@" in (url.database or ""):
            # Part of the password would pass for the host, which errors do show.
            raise ConfigError("`url` is ambiguous. In a user's name or a password, write @ as %40 and / as %2F.")
        self.url = url if self._is_sqlite else url.set(drivername="postgresql+psycopg")
        given = [url.password, *(value for key, value in url.query.items() if "password" in key)]
        self._secrets = [secret for secret in given if isinstance(secret, str) and secret]

    def __str__(self) -> str:
        url = self.url
        return str(URL.create(url.get_backend_name(), host=url.host, port=url.port, database=url.database))

    def file(self, directory: Path) -> Path | None:
        """SQLite's file, or None for PostgreSQL."""
        return directory / Path(self.url.database or "").expanduser() if self._is_sqlite else None

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text
