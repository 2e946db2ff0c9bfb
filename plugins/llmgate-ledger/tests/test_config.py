import pytest
from llmgate_ledger import Ledger

from llmgate import ConfigError, Gateway
from llmgate.testing import SimulatedServer, check_plugin, rig


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"prices": {"m": {"input": -1, "output": 1}}}, r"prices\.m\.input` must be 0 or more"),
        ({"prices": {"m": {"input": 1, "output": float("nan")}}}, r"prices\.m\.output` must be a number"),
        ({"prices": {"m": {"input": 1, "output": 1e-12}}}, "at most 9 decimal places"),
        ({"prices": {"m": {"input": 1}}}, "output"),
        ({"prices": {"m": {"input": 1, "outptu": 1}}}, "Did you mean 'output'"),
        ({"callers": {"ann": {"monthly_budget": 1e30}}}, r"callers\.ann\.monthly_budget` must be at most"),
        ({"teams": {"ml": {"monthly_budget": -1}}}, r"teams\.ml\.monthly_budget` must be 0 or more"),
        ({"teams": {"ml": {"prepaid": True}}}, "unknown key 'prepaid'"),
        ({"backends": {"a": {"prices": {"m": {"image": -1}}}}}, r"backends\.a\.prices\.m\.image` must be 0 or more"),
        ({"prices": {"m": {}}}, r"prices\.m` needs both `input` and `output`, or one of `image`"),
        ({"monthly_budget": "plenty"}, "monthly_budget"),
        ({"largest_top_up": 0}, "`largest_top_up` must be above 0"),
        ({"currency": "=1+1"}, "currency"),
        ({"url": "sqlite://"}, "needs a file"),
        ({"url": "ledger.db"}, "must be like sqlite:///"),
        ({"url": "mysql://u:s3cret@db/x"}, "must be like"),
        ({"url": "postgresql://u:s3cret/x"}, "must be like"),
        ({"url": "postgresql://u:a@s3cret@db/x"}, "write @ as %40"),
    ],
)
def test_a_bad_option_is_named_and_no_password_is(options, said):
    with pytest.raises(ConfigError, match=said) as caught:
        Gateway(plugins=[{"use": "ledger", **options}])
    assert "s3cret" not in str(caught.value) and caught.value.__cause__ is None


async def test_nothing_is_touched_before_the_start_and_then_sqlite_is_beside_the_file(tmp_path):
    (tmp_path / "llmgate.toml").write_text('open = true\nplugins = ["ledger"]')
    gateway = Gateway.from_toml(tmp_path / "llmgate.toml")
    assert (await gateway.status())["ledger"] == {"database": "sqlite:///ledger.db", "currency": "USD"}
    assert [path.name for path in tmp_path.iterdir()] == ["llmgate.toml"]
    async with gateway.lifespan():
        assert (tmp_path / "ledger.db").exists()


@pytest.mark.parametrize("options", [{"url": "sqlite:///no/such.db"}, {"spool": "no/such.db"}, {"url": "sqlite:///x"}])
async def test_an_unusable_file_stops_the_start(options, tmp_path):
    (tmp_path / "x").write_text("Not a database. " * 100)
    with pytest.raises(ConfigError, match="cannot be used"):
        await Gateway(plugins=[{"use": "ledger", **options}], directory=tmp_path, open=True).start()


async def test_check_names_what_has_no_price_no_key_or_no_authenticator():
    backends = [{"url": "http://127.0.0.1:1", "models": ["m"]}]
    auth = {"use": "auth", "keys": [{"name": "ann", "key": "k"}]}
    assert await Gateway(backends, [auth, Ledger(callers={"anne": {}})]).check() == [
        "ledger: no key is named 'anne'.",
        "ledger: the model 'm' has no price, so it is free.",
    ]
    prices = {name: {"input": 1, "output": 1} for name in ("*", "batch/m")}
    assert await Gateway(backends, [Ledger(prices=prices)]).check() == [
        "ledger: the price for 'batch/m' fits no model. Prices go by the pool's names."
    ]
    assert "share the account" in (await Gateway(backends, [Ledger(prepaid=True)]).check())[-1]


async def test_check_knows_globs_teams_and_backends():
    backends = [{"name": name, "url": f"http://127.0.0.1:{port}", "models": ["m"]} for port, name in enumerate("ab", 1)]
    auth = {"use": "auth", "keys": [{"name": "ann", "key": "k", "team": "ml"}]}
    own = {"prices": {"m": {"image": 1}}}
    teams = {"m*": {"monthly_budget": 1}, "web": {}}
    assert await Gateway(
        backends, [auth, Ledger(callers={"a*": {}}, teams=teams, backends={"a": own, "c": own})]
    ).check() == [
        "ledger: no key is in the team 'web'.",
        "ledger: the model 'm' has no price on 'b', so callers with a balance or a budget cannot use it there.",
        "ledger: no backend is named 'c'.",
    ]


@pytest.mark.parametrize("budget", [None, 1000])
async def test_it_keeps_the_plugin_contract(sqlite, budget):
    prices = {"*": {"input": 1, "output": 1}}
    await check_plugin(Ledger(url=sqlite.url, spool=sqlite.folder / "spool.db", prices=prices, monthly_budget=budget))
    assert (sqlite.sql("SELECT * FROM ledger_reservations"), sqlite.discrepancies()) == ([], [])
    assert {"ok", "failed", "cancelled"} == {outcome for (outcome,) in sqlite.sql("SELECT outcome FROM ledger_entries")}


async def test_two_databases_in_one_folder_have_a_spool_each(tmp_path):
    for name in "ab":
        async with rig(SimulatedServer(), plugins=[Ledger(url=f"sqlite:///{name}.db")], directory=tmp_path):
            pass
    assert len(list(tmp_path.glob("ledger-spool-*.db"))) == 2
