"""Follows docs/teams.md, with its own configuration and its own commands."""

import asyncio
import csv
import json
import os
import re
import sys
import time
from pathlib import Path

from llmgate.testing import DEFAULT_ANSWER, SimulatedServer, chat_body, loopback_client, serve
from tests.support import serving

PAGE = (Path(__file__).parents[3] / "docs/teams.md").read_text()
BIN = Path(sys.executable).parent
PEOPLE = {
    name: {"email": f"{name}@example.com", "email_verified": True, "groups": [group]}
    for name, group in {"ann": "ml", "wes": "web", "sal": "sales"}.items()
}


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE)


class Terminal:
    def __init__(self, folder):
        self.folder, self.address = folder, ""
        self.variables = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}

    async def run(self, block):
        """Returns what each line printed."""
        printed = []
        for line in block.splitlines():
            line = line.replace("localhost:4000", self.address).replace(
                "2027-01", time.strftime("%Y-%m", time.gmtime())
            )
            assignment = re.fullmatch(r"(\w+)=\$\((.*)\)", line)
            pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
            command = assignment[2] if assignment else line
            process = await asyncio.create_subprocess_shell(command, cwd=self.folder, env=self.variables, **pipes)
            out, err = await process.communicate()
            assert process.returncode == 0, (line, out, err)
            printed.append(out.decode())
            if assignment:
                self.variables[assignment[1]] = out.decode().strip()
        return printed


async def test_three_teams_go_from_nothing_to_a_monthly_report(idp, tmp_path):
    _, first_keys, start, shop, issue, sign_in, personal, revoke, debit, report = blocks("sh")
    terminal, server = Terminal(tmp_path), SimulatedServer(["qwen3", "coder"], kind="vllm")
    async with idp.identity_provider(PEOPLE) as provider, serve(server, lifespan="off") as backend:
        config = blocks("toml")[0].replace("http://gpu-a:8080", backend.url)
        (tmp_path / "llmgate.toml").write_text(config.replace("https://login.example.com", provider.issuer))
        assert "warning" not in (await terminal.run(first_keys))[-1].lower()
        async with (
            serving(BIN / "llmgate", *start.split()[1:], cwd=tmp_path) as gateway,
            loopback_client(gateway.url) as client,
            loopback_client(provider.issuer) as login,
        ):
            terminal.address = gateway.url

            async def token(person):
                return (await login.post("/token", data={"username": person})).json()["access_token"]

            async def get(key, path):
                return await client.get(path, headers={"x-api-key": key})

            async def chat(key, model="qwen3"):
                body = chat_body(model=model)
                return (await client.post("/v1/chat/completions", json=body, headers={"x-api-key": key})).status_code

            assert DEFAULT_ANSWER in (await terminal.run(shop))[-1]
            nightly = json.loads((await terminal.run(issue))[0])["key"]
            terminal.variables["ACCESS_TOKEN"] = await token("ann")
            assert DEFAULT_ANSWER in (await terminal.run(sign_in))[0]
            laptop, wallet = map(json.loads, await terminal.run(personal))
            assert (wallet["team"], 199 < float(wallet["team_budget_left"]) <= 200) == ("ml", True)
            assert (await get(laptop["key"], "/v1/wallet/balance")).json()["caller"] == "ann@example.com"
            await terminal.run(revoke)
            async with asyncio.timeout(20):
                while (await get(laptop["key"], "/v1/models")).status_code != 401:
                    await asyncio.sleep(0.05)
            await terminal.run(debit)
            table, _ = await terminal.run(report)

            wes, prom = await token("wes"), terminal.variables["PROM_KEY"]
            assert [await chat(key) for key in (wes, nightly, await token("sal"), prom)] == [200, 402, 403, 403]
            assert await chat(wes, "coder") == 403
            assert [(await get(prom, path)).status_code for path in ("/metrics", "/admin/keys")] == [200, 403]
    assert table == blocks("text")[0]
    rows = csv.DictReader((tmp_path / "january.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [(row["team"], row["caller"], row["tag:project"], row["user"]) for row in rows] == [
        ("ml", "ann@example.com", "", ""),
        ("research", "nightly", "", ""),
        ("web", "shop", "checkout", "customer-7"),
    ]
