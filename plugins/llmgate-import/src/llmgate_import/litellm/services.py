"""The master key, the database and Redis."""

import re

from llmgate_import.result import NO_KEYS, Result
from llmgate_import.setting import Setting
from llmgate_import.variables import is_variable, variable

_OTHER_SIGN_INS = ("custom_auth", "enable_jwt_auth", "enable_oauth2_auth", "enable_oauth2_proxy_auth")
# Prisma's own, which PostgreSQL's driver refuses.
_PRISMA_OPTION = re.compile(r"(schema|connection_limit|pool_timeout|pgbouncer|socket_timeout|sslaccept)=")
_REDIS_PASSWORD = "The password is now part of a URL, so percent-encode any special characters in its variable."


def add_keys(general: Setting, defined: Setting, result: Result) -> None:
    master, database = general["master_key"], general["database_url"]
    url = _database_url(database, result)
    if key := master.text():
        key = result.secrets.hide(key, "master key", master.path, apart=True)
    elif master or url or defined["LITELLM_MASTER_KEY"] or any(general[name].value for name in _OTHER_SIGN_INS):
        key = variable("LITELLM_MASTER_KEY")  # Where LiteLLM looks, if its file has none.
    else:
        return result.notes.append(NO_KEYS)
    result.put("auth", "keys", value=[{"name": "master", "key": key, "admin": True}])
    result.put("keys", "url", value=url)
    result.put("ledger", "url", value=url)
    if not url:
        result.notes.append("Keys that LiteLLM issued are not in its file. Issue new ones with the `keys` plugin.")


def _database_url(setting: Setting, result: Result) -> str | None:
    if (url := setting.text()) is None:
        return None
    if not is_variable(url) and not re.match(r"postgres(ql)?://", url):
        setting.lose("It is not a PostgreSQL URL.")
        return None
    setting.change(
        "llmgate makes tables of its own, so give it a database that LiteLLM does not use. LiteLLM's keys, teams, "
        "stored models and spending are not copied. Issue new keys with `llmgate keys`."
    )
    url = result.secrets.hide_within(re.sub("^postgres:", "postgresql:", url), "database", setting.path)
    base, _, query = url.partition("?")
    kept = "&".join(option for option in query.split("&") if not _PRISMA_OPTION.match(option))
    if kept != query:
        setting.change("The URL's options for Prisma are left out.")
    return f"{base}?{kept}" if kept else base


def add_redis(router: Setting, settings: Setting, result: Result) -> None:
    """LiteLLM shares its limits through the router's Redis, or else through its cache's."""
    cache = settings["cache_params"]
    url = _redis_url(router, "redis_", result)
    if settings["cache"].value is False:
        settings["cache"].accept()
    elif url is None and settings["cache"] and (cache["type"].written or "redis") == "redis":
        url = _redis_url(cache, "", result)
        if url and cache["type"].text():
            cache["type"].change("Redis shares slots and limits between workers. It holds no cache of answers.")
    result.put("redis", "url", value=url)


def _redis_url(section: Setting, prefix: str, result: Result) -> str | None:
    whole = section[f"{prefix}url"] or section["redis_url"]
    if url := whole.text():
        return result.secrets.hide_within(url, "redis", whole.path)
    if (host := section[f"{prefix}host"].text()) is None:
        return None
    user, port, database = (section[prefix + key].text() for key in ("username", "port", "db"))
    login, password = "", section[f"{prefix}password"]
    if text := password.text():
        password.change(_REDIS_PASSWORD)
        login = f"{user or ''}:{result.secrets.hide(text, 'redis password', password.path)}@"
    elif user:
        login = f"{user}@"
    scheme = "rediss" if section[f"{prefix}ssl"].flag() else "redis"
    return f"{scheme}://{login}{host}:{port or 6379}" + (f"/{database}" if database else "")
