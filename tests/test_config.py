import asyncio
from contextlib import asynccontextmanager
from importlib.metadata import EntryPoint

import pytest

from llmgate import Backend, ConfigError, Gateway, checked, hookimpl
from llmgate.builtin.auth import Auth
from llmgate.testing import Answer, SimulatedServer, chat_body, loopback_client, rig, serve, until
from tests.support import queue_reaches

SAMPLE = '# café\n[[backends]]\nname = "gpü"\nurl = "gpu:8080"\nslots = 2\n'


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "llmgate.toml").write_bytes(text.encode(encoding))
    return Gateway.from_toml(tmp_path / "llmgate.toml")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_works_however_it_was_saved(tmp_path, encoding, newline):
    assert load(tmp_path, SAMPLE.replace("\n", newline), encoding).pool.get("gpü").slots == 2


@pytest.mark.parametrize(
    ("pasted", "meant"),
    [
        *(
            (url, "http://gpu:8080/v1")
            for url in ("gpu:8080", " http://gpu:8080/ ", "HTTP://GPU:8080/v1/", "gpu:8080/api/chat")
        ),
        ("http://gpu:8080/v1/chat/completions", "http://gpu:8080/v1"),
        ("http://gpu:8080/v1/models", "http://gpu:8080/v1"),
        ("https://user:pw@llm.example.com/api/v1?key=s", "https://llm.example.com/api/v1"),
        ("https://llm.example.com/v1beta/openai/chat/completions", "https://llm.example.com/v1beta/openai"),
        ("https://llm.example.com/.", "https://llm.example.com/."),
        ("[::1]:8080", "http://[::1]:8080/v1"),
    ],
)
def test_a_url_works_as_people_paste_it(pasted, meant):
    assert str(Backend(pasted).address) == meant


def test_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("NAME", 'a "b" ${C}')
    monkeypatch.setenv("EMPTY", "")
    text = '[[backends]]\nurl = "x"\nname = "${NAME}"\nslots = "${SLOTS:-3}"\nowner = "${EMPTY:-me} $${X} $5"\n'
    (backend,) = load(tmp_path, text).pool
    assert (backend.name, backend.slots, backend.owner) == ('a "b" ${C}', 3, "me ${X} $5")


BACKEND = '[[backends]]\nurl = "x"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[backend]]", "unknown key 'backend'. Did you mean 'backends'?"),
        ("[backends]", "Write [[backends]]"),
        (BACKEND + "slot = 1", "backends[0]: unknown key 'slot'. Did you mean 'slots'?"),
        (BACKEND + 'slots = "many"', "backends[0].slots: expected a whole number, got a string."),
        (BACKEND + "slots = 0", "backends[0].slots: expected a whole number >= 1."),
        (BACKEND + 'models = "a"', "backends[0].models: expected a table or a list, got a string."),
        (BACKEND + 'kind = "lama.cpp"', "Did you mean 'llama.cpp'?"),
        (BACKEND + 'routes = ["chats"]', "Did you mean 'chat'?"),
        (BACKEND + 'transport = "http"', 'backends[0]: transport must be "direct" or "httpx".'),
        (
            BACKEND + 'api_key = "${HOSTED_KY}"',
            "backends[0].api_key: the environment variable HOSTED_KY is not set. Did you mean 'HOSTED_KEY'?",
        ),
        (BACKEND + 'headers = { "key: sk-secret" = "" }', "backends[0]: 'key:...' is not a header name"),
        (
            BACKEND + 'models = { qwen2.5 = "q" }',
            'backends[0].models: put a name with a dot in quotes, as in "qwen2.5".',
        ),
        (BACKEND + 'origins = ["*"]', "backends[0]: unknown key 'origins'. Move it above"),
        (BACKEND + 'plugins = ["vote"]', "backends[0]: unknown key 'plugins'. Move it above"),
        ('plugins = ["vote"]\n[[plugins]]\nuse = "auth"', "Write all of `plugins` one way"),
        (BACKEND + 'tags = { a = "x", b = 1, c = 2 }', "backends[0].tags.b: expected a string"),
        (BACKEND + 'socket = "${UNSET:-}"', "backends[0].socket: expected a path"),
        (BACKEND + 'ca_file = "~nobody-at-all/ca.pem"', "backends[0].ca_file: the home folder"),
        ("open = True", "Write true and false in lower case."),
        ('backends = ["http:/x"]', "the URL must start with http://."),
        ('backends = ["http://me:12/sk-secret@x"]', "Write / in a login as %2F"),
        (BACKEND + "api_key = sk-secret", "line 3"),
        (BACKEND + "name = “a”", "straight quotes"),
        (BACKEND + 'name = "a"\n' + BACKEND + 'name = "a"', "backends[1].name: there are two backends named 'a'."),
        ('[[backends]]\nurl = "https://x"\nca_file = "absent.pem"', "absent.pem"),
        ('[[backends]]\nurl = "ftp://sk-secret@x"', "backends[0]: the URL must start with http"),
        ('[[backends]]\nurl = "x:port"', "malformed host or port"),
        ('[[backends]]\nname = "a"', "backends[0]: missing key 'url'."),
        ('plugins = ["vot"]', "plugins[0].use: unknown plugin 'vot'. Did you mean 'vote'?"),
        ('plugins = ["vote", "vote"]', "listed twice"),
        ("plugins = [3]", "plugins[0]: expected a plugin's name or a table."),
        ('plugins = ["absent:Thing"]', "'absent' cannot be imported"),
        ('[[plugins]]\nuses = "vote"', "unknown key 'uses'. Did you mean 'use'?"),
        (
            '[[plugins]]\nuse = "heartbeat"\nintervall = 1',
            "plugins[0] (heartbeat): unknown key 'intervall'. Did you mean 'interval'?",
        ),
        ('[[plugins]]\nuse = "heartbeat"\ninterval = nan', "interval: expected a number > 0"),
        ('[[plugins]]\nuse = "auth"', "plugins[0] (auth): missing key 'keys'."),
        (
            '[[plugins]]\nuse = "auth"\nkeys = [{ name = "a", key = "sk-secret", model = [] }]',
            "keys[0]: unknown key 'model'. Did you mean 'models'?",
        ),
        ('[[plugins]]\nuse = "auth"\nkeys = [{ name = "a", key = "${UNSET:-}" }]', "keys[0].key is empty."),
        ('[[plugins]]\nuse = "slots"\nenabled = false', "no plugin provides `admit`"),
        ('[[plugins]]\nuse = "vote"\nextract = "("', "extract is not a regular expression"),
        ("[limits]\nbody = 1", "limits: unknown key 'body'. Did you mean 'body_bytes'?"),
        ('origins = ["chat.example.com"]', "must be a scheme and a host"),
        ('forward_headers = ["Cookie"]', "'cookie' is never sent to a backend"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(tmp_path, monkeypatch, text, message):
    monkeypatch.setenv("HOSTED_KEY", "sk-secret")
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, text)
    assert str(caught.value).startswith(f"{tmp_path / 'llmgate.toml'}: ")
    assert message in str(caught.value)
    assert "sk-secret" not in str(caught.value)


def test_python_is_checked_as_toml_is():
    with pytest.raises(ConfigError, match="Did you mean 'slots'"):
        Backend("x", slot=1)
    with pytest.raises(ConfigError, match=r"Auth.keys\[0\]: missing key `key`"):
        Auth(keys=[{"name": "a"}])
    with pytest.raises(ConfigError, match="give an instance"):
        Gateway(plugins=[Auth])


def test_a_plugin_beside_the_file_gets_checked_options_and_may_be_listed_twice(tmp_path):
    (tmp_path / "rules.py").write_text(
        "from pathlib import Path\nfrom llmgate import hookimpl\n"
        "class Rule:\n"
        "    def __init__(self, size: int, store: Path = Path()):\n        self.size, self.store = size, store\n"
        "    @hookimpl\n    def route(self, backends):\n        return backends\n"
    )
    entry = '[[plugins]]\nuse = "rules:Rule"\nname = "{}"\nsize = {}\nstore = "data"\n'
    gateway = load(tmp_path, entry.format("one", 1) + entry.format("two", 2))
    assert [(p.name, p.instance.size, p.instance.store) for p in gateway.plugins if not p.default] == [
        ("one", 1, tmp_path / "data"),
        ("two", 2, tmp_path / "data"),
    ]
    with pytest.raises(ConfigError, match="size: expected a whole number"):
        load(tmp_path, entry.format("one", '"big"'))


def test_installing_a_plugin_does_not_enable_it_and_a_name_must_be_one_plugins(monkeypatch):
    from llmgate.hooks import loader

    assert "region" not in Gateway().providers("route")
    installed = [*loader.entry_points(group=loader.GROUP), EntryPoint("vote", "other:Vote", loader.GROUP)]
    monkeypatch.setattr(loader, "entry_points", lambda group: installed)
    with pytest.raises(ConfigError, match="two entry points are named 'vote'"):
        Gateway(plugins=["vote"])


class Lived:
    def __init__(self):
        self.lives = []

    @hookimpl
    @asynccontextmanager
    async def lifespan(self):
        self.lives.append("start")
        yield
        self.lives.append("stop")


async def test_backends_leases_the_queue_and_unchanged_plugins_outlive_a_reload(tmp_path):
    hold, path, lived = asyncio.Event(), tmp_path / "llmgate.toml", Lived()
    server = SimulatedServer(slots=2, answer=Answer(hold=hold))
    async with serve(server, lifespan="off") as backend:
        path.write_text(f'open = true\n[[backends]]\nurl = "{backend.url}"\n')
        gateway = Gateway.from_toml(path, plugins=[lived])
        before = {plugin.name: plugin.instance for plugin in gateway.plugins}
        async with serve(gateway) as front, loopback_client(front.url) as client:

            def calls():
                return asyncio.gather(*(client.post("/chat/completions", json=chat_body()) for _ in range(4)))

            early = calls()
            await queue_reaches(gateway, 2)
            path.write_text(
                f'[[backends]]\nurl = "{backend.url}"\nname = "new"\n[[plugins]]\nuse = "slots"\nageing = 5\n'
            )
            await gateway.reload()
            late = calls()
            await queue_reaches(gateway, 6)

            path.write_text("[[backends]]\nslot = 1")
            with pytest.raises(ConfigError, match="unknown key 'slot'"):
                await gateway.reload()
            hold.set()
            assert {reply.status_code for reply in [*await early, *await late]} == {200}
            await until(lambda: not gateway.pool.get("new").in_flight)
            assert [p.name for p in gateway.plugins if p.instance is not before[p.name]] == ["slots"]
    assert (server.peak, lived.lives) == (2, ["start", "stop"])


def test_a_plugin_that_a_variable_turns_off_needs_no_other_variable(tmp_path):
    text = '[[plugins]]\nuse = "auth"\nenabled = "${UNSET:-false}"\nkeys = [{ name = "a", key = "${UNSET}" }]'
    assert load(tmp_path, text).providers("authenticate") == []


def test_a_port_in_hosts_or_a_default_one_in_origins_is_passed_over():
    settings = Gateway(
        hosts=["GW.test:4000", "[::1]:80", "::2"], origins=["https://a.test:443/", "http://b:8080"]
    ).settings
    assert (settings.hosts, settings.origins) == (("gw.test", "::1", "::2"), ("https://a.test", "http://b:8080"))


async def test_one_server_listed_twice_is_a_warning():
    gateway = Gateway(["gpu:1", "gpu:2", "http://gpu:1/v1", {"url": "gpu:2", "api_key": "another"}])
    assert await gateway.check() == [
        "slots: 'backend-1' and 'backend-3' are one server, and each would fill its slots."
    ]


def test_a_hint_that_only_a_type_checker_knows_leaves_the_others_checked():
    class Plugin:
        @checked
        def __init__(self, count: "int", more: "Unknown" = None):  # noqa: F821
            self.count = count

    assert Plugin("5").count == 5
    with pytest.raises(ConfigError, match="count: expected a whole number"):
        Plugin("many")


@pytest.mark.parametrize("before", ["", "slots = 2", 'models = ["sim"]'])
async def test_a_reload_under_load_overfills_no_server_that_has_yet_to_state_its_slots(tmp_path, before):
    hold = asyncio.Event()
    servers = [SimulatedServer(slots=2, answer=Answer(hold=hold)), SimulatedServer(slots=3, answer=Answer(hold=hold))]
    async with serve(servers[0], lifespan="off") as old, serve(servers[1], lifespan="off") as new:
        text = f'open = true\n[[backends]]\nurl = "{old.url}"\n'
        gateway = load(tmp_path, text + before)
        async with serve(gateway) as front, loopback_client(front.url) as client:
            calls = asyncio.gather(*(client.post("/v1/chat/completions", json=chat_body(str(n))) for n in range(12)))
            await queue_reaches(gateway, 10)
            added = "" if before else f'[[backends]]\nurl = "{new.url}"\nmodels = ["sim"]'
            (tmp_path / "llmgate.toml").write_text(text + added)
            await gateway.reload()
            await until(lambda: all(backend.slots and backend.models for backend in gateway.pool))
            await until(lambda: sum(server.active for server in servers) >= (2 if before else 5))
            hold.set()
            assert {reply.status_code for reply in await calls} == {200}
    assert [server.peak for server in servers] == [2, 0 if before else 3]


@pytest.mark.parametrize("kind", ["vllm", "ollama"])
async def test_a_new_backend_that_states_no_slots_keeps_no_guess_at_them(kind):
    async with rig() as test, serve(SimulatedServer(kind=kind), lifespan="off") as new:
        backend = test.gateway.pool.add(Backend(new.url, models=["sim"]))
        assert backend.slots == 1
        await until(lambda: backend.kind == kind)
        assert backend.slots is None


async def test_a_backend_that_the_file_took_over_and_dropped_can_be_added_again(tmp_path):
    text = '[[plugins]]\nuse = "auth"\nkeys = [{ name = "ops", key = "ops", admin = true }]\n'
    gateway = load(tmp_path, text)
    async with (
        serve(SimulatedServer(), lifespan="off") as server,
        serve(gateway) as front,
        loopback_client(front.url, headers={"x-api-key": "ops"}) as client,
    ):
        assert (await client.post("/admin/backends", json={"url": server.url, "name": "b"})).status_code == 201
        for listed in (f'[[backends]]\nname = "b"\nurl = "{server.url}"', ""):
            (tmp_path / "llmgate.toml").write_text(text + listed)
            await gateway.reload()
        assert (await client.post("/admin/backends", json={"url": server.url, "name": "b"})).status_code == 201


async def test_a_reload_of_an_empty_file_changes_nothing(tmp_path):
    (path := tmp_path / "llmgate.toml").write_text(
        'backends = ["127.0.0.1:1"]\nplugins = [{ use = "health", enabled = false }]'
    )
    gateway = Gateway.from_toml(path, open=True)
    async with gateway.lifespan():
        path.write_text("\n")
        with pytest.raises(ConfigError, match=r"llmgate\.toml: it is empty"):
            await gateway.reload()
        assert len(gateway.pool) == 1
        path.write_text("backends = []")
        await gateway.reload()
        assert not gateway.pool
