import asyncio
import contextlib
import shutil

import certifi
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import pytest

from llmgate import ConfigError, Gateway
from llmgate.testing import Answer, SimulatedServer, serve, until

from .support import gateway_with, names

SRV = "_http._tcp.llama.test."


class NameServer(asyncio.DatagramProtocol):
    def __init__(self, zone):
        self.zone, self.fault, self.questions = zone, None, 0

    def connection_made(self, transport):
        self.transport = transport
        self.address = f"127.0.0.1:{transport.get_extra_info('sockname')[1]}"

    def datagram_received(self, data, sender):
        self.questions += 1
        answer = dns.message.make_response(dns.message.from_wire(data))
        name, kind = answer.question[0].name, dns.rdatatype.to_text(answer.question[0].rdtype)
        if self.fault == "silence":
            return
        if self.fault or str(name) not in self.zone:
            answer.set_rcode(dns.rcode.from_text(self.fault or "NXDOMAIN"))
        elif records := self.zone[str(name)].get(kind):
            answer.answer.append(dns.rrset.from_text_list(name, 0, "IN", kind, records))
        self.transport.sendto(answer.to_wire(), sender)


@contextlib.asynccontextmanager
async def name_server(zone):
    loop = asyncio.get_running_loop()
    transport, server = await loop.create_datagram_endpoint(lambda: NameServer(zone), local_addr=("127.0.0.1", 0))
    with contextlib.closing(transport):
        yield server


def plugin(url, server, **options):
    return {"use": "dns", "url": url, "nameservers": [server.address], "interval": 0.05} | options


async def test_every_address_is_a_backend_and_one_that_leaves_is_drained():
    release = asyncio.Event()
    first, second = (SimulatedServer(answer=Answer(text, hold=release), api_key="k") for text in ("One.", "Two."))
    zone = {"llama.test.": {"A": ["127.0.0.1"]}}
    async with serve(first, lifespan="off") as a, serve(second, lifespan="off", host="127.0.0.2", port=a.port):
        options = {"backend": {"api_key": "k", "tags": {"zone": "eu"}}}
        async with name_server(zone) as ns, gateway_with(plugin(f"llama.test:{a.port}", ns, **options)) as test:
            running = asyncio.create_task(test.chat())
            await until(lambda: first.active)
            [old] = test.gateway.pool
            assert old.tags == {"zone": "eu"}
            assert old.slots == 4
            assert "127.0" not in old.name

            zone["llama.test."]["A"] = ["127.0.0.2"]
            await until(lambda: old not in test.gateway.pool)
            zone["llama.test."]["A"] = ["127.0.0.1", "127.0.0.2"]
            await until(lambda: len(test.gateway.pool) == 2)
            assert old in test.gateway.pool
            assert old.in_flight == 1
            zone["llama.test."]["A"] = ["127.0.0.2"]
            await until(lambda: old not in test.gateway.pool)

            release.set()
            assert (await running).json()["choices"][0]["message"]["content"] == "One."
            assert (await test.chat()).json()["choices"][0]["message"]["content"] == "Two."


async def test_srv_records_give_ports_weights_and_backups():
    async with serve(SimulatedServer(), lifespan="off") as a, serve(SimulatedServer(), lifespan="off") as b:
        records = [f"0 7 {a.port} pod.test.", f"10 0 {b.port} pod.test.", "0 1 1 gone.test.", "0 0 0 ."]
        zone = {SRV: {"SRV": records}, "pod.test.": {"A": ["127.0.0.1"]}}
        async with name_server(zone) as ns, gateway_with(plugin(f"http://{SRV}", ns)) as test:
            found = {backend.address.port: (backend.weight, backend.overflow_after) for backend in test.gateway.pool}
            assert found == {a.port: (7, None), b.port: (1, 5)}
            assert (await test.chat()).headers["x-llmgate-backend"].startswith("llama-")


@pytest.mark.parametrize(
    ("family", "hosts"), [("any", {"127.0.0.1", "::1"}), ("ipv4", {"127.0.0.1"}), ("ipv6", {"::1"})]
)
async def test_families(family, hosts):
    async with name_server({"llama.test.": {"A": ["127.0.0.1"], "AAAA": ["::1"]}}) as ns:
        unprobed = {"use": "health", "enabled": False}
        async with gateway_with(plugin("llama.test:8080", ns, family=family), unprobed) as test:
            assert {backend.address.host for backend in test.gateway.pool} == hosts


@pytest.mark.parametrize(("ipv4", "host"), [(["127.0.0.1"], "127.0.0.1"), ([], "::1")])
async def test_by_default_a_server_with_two_kinds_of_address_is_one_backend(ipv4, host):
    async with name_server({"llama.test.": {"A": ipv4, "AAAA": ["::1"]}}) as ns:
        async with gateway_with(plugin("llama.test:8080", ns), {"use": "health", "enabled": False}) as test:
            assert [backend.address.host for backend in test.gateway.pool] == [host]


@pytest.mark.parametrize("fault", ["SERVFAIL", "NXDOMAIN", "NOERROR", "silence"])
async def test_a_failed_look_up_keeps_the_last_good_list(fault, caplog):
    async with serve(SimulatedServer(), lifespan="off") as a, name_server({"llama.test.": {"A": ["127.0.0.1"]}}) as ns:
        async with gateway_with(plugin(f"llama.test:{a.port}", ns, timeout=1)) as test:
            await until(lambda: names(test))
            ns.fault = fault
            await until(lambda: "the last good list stays" in caplog.text)
            assert (await test.chat()).status_code == 200
            assert (await test.gateway.status())["dns"]["problem"]


async def test_with_no_nameservers_the_system_is_asked():
    async with serve(SimulatedServer(), lifespan="off") as a:
        async with gateway_with({"use": "dns", "url": f"localhost:{a.port}", "family": "ipv4"}) as test:
            assert (await test.chat()).status_code == 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nameservers": ["dns.test"]}, "not an IP address"),
        ({"backend": {"slot": 1}}, "Did you mean 'slots'"),
        ({"backend": {"url": "x"}}, "cannot set 'url'"),
        ({"url": "ftp://x"}, "must start with http"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ConfigError, match=message):
        Gateway([], [{"use": "dns", "url": "llama.test"} | options])


async def test_two_entries_for_one_address_keep_their_own_paths():
    async with serve(SimulatedServer(), lifespan="off") as socket:
        entry = {"use": "dns", "family": "ipv4"}
        entries = [
            entry | {"name": name, "url": f"localhost:{socket.port}/{name}/v1", "backend": {"models": [name]}}
            for name in ("one", "two")
        ]
        async with gateway_with(*entries) as test:
            assert sorted(test.gateway.pool.models()) == ["one", "two"]


def write_config(folder, url, server, backend=""):
    file = folder / "llmgate.toml"
    file.write_text(f"""
        open = true
        [[plugins]]
        use = "health"
        enabled = false
        [[plugins]]
        use = "dns"
        url = "{url}"
        nameservers = ["{server.address}"]
        interval = 0.05
        backend = {{ {backend} }}
    """)
    return file


async def test_an_unknown_kind_is_reported_and_stops_the_start(tmp_path):
    async with name_server({"llama.test.": {"A": ["127.0.0.1"]}}) as ns:
        gateway = Gateway.from_toml(write_config(tmp_path, "llama.test:8080", ns, 'kind = "tgi"'))
        with pytest.raises(ConfigError, match="'tgi' is not one of"):
            async with gateway.lifespan():
                pass
        assert "'tgi' is not one of" in "".join(await gateway.check())


async def test_backends_stay_while_their_certificates_cannot_be_read(tmp_path, caplog):
    zone = {"llama.test.": {"A": ["127.0.0.1"]}}
    shutil.copy(certifi.where(), tmp_path / "ca.pem")
    async with name_server(zone) as ns:
        gateway = Gateway.from_toml(write_config(tmp_path, "https://llama.test:8443", ns, 'ca_file = "ca.pem"'))
        async with gateway.lifespan():
            [first] = gateway.pool
            write_config(tmp_path, "https://llama.test:8443", ns, 'ca_file = "misspelt.pem"')
            with pytest.raises(ConfigError, match=r"misspelt\.pem"):
                await gateway.reload()
            assert list(gateway.pool) == [first]

            (tmp_path / "ca.pem").unlink()
            zone["llama.test."]["A"] = ["127.0.0.1", "127.0.0.2"]
            await until(lambda: "cannot join" in caplog.text)
            assert list(gateway.pool) == [first]
            assert caplog.text.count("cannot join") == 1


async def test_a_backend_that_a_reload_brings_is_logged_once(tmp_path, caplog):
    caplog.set_level("INFO", "llmgate")
    async with name_server({"one.test.": {"A": ["127.0.0.1"]}, "two.test.": {"A": ["127.0.0.2"]}}) as ns:
        gateway = Gateway.from_toml(write_config(tmp_path, "one.test:8080", ns))
        async with gateway.lifespan():
            for backend_options in ("", "slots = 2"):
                write_config(tmp_path, "two.test:8080", ns, backend_options)
                await gateway.reload()
                later = ns.questions + 6
                await until(lambda later=later: ns.questions >= later)
            [backend] = gateway.pool
            assert caplog.text.count(f"{backend.name!r} has joined") == 1
