"""The status page, in Chromium."""

import asyncio
import re
import time

import pytest
from playwright.async_api import expect

from llmgate import Backend, Gateway, Record, State, hookimpl
from llmgate.builtin.status import Status
from llmgate.testing import Answer, Refusal, SimulatedServer, chat_body, loopback_client, rig, until
from llmgate.testing.batching import Hardware
from tests.clients.test_browser import CookieLogin, mounted
from tests.support import hang_up, off

MARKUP = '<img src=x onerror="document.title=1">'
CHAT = "/v1/chat/completions"
WEB = {"x-api-key": "web"}
OPS = {"name": "ops", "key": "ops", "admin": True}
AUTH = {"use": "auth", "keys": [OPS, {"name": "web", "key": "web"}, {"name": "eye", "key": "eye", "role": "viewer"}]}
PHONE = {"width": 360, "height": 740}
SIDEWAYS = """[...document.querySelectorAll("html, body *:not(input)")]
    .filter((e) => e.clientWidth && e.scrollWidth > e.clientWidth + 1).map((e) => e.id || e.tagName)"""


@pytest.fixture
async def visit(browser):
    """Opens a page, and signs in if given a key. No page may raise, break its policy, or make an image of a name."""
    pages, problems = [], []
    expect.set_options(timeout=30_000)

    async def open_page(url, key=None, **options):
        pages.append(page := await browser.new_page(**options))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: "Content Security" in said.text and problems.append(said.text))
        page.on("request", lambda asked: asked.url.split("/")[2] != url.split("/")[2] and problems.append(asked.url))
        await page.goto(url)
        if key:
            await sign_in(page, key)
            await expect(page.locator("#reader")).not_to_be_empty()
        return page

    yield open_page
    assert problems == []
    for page in pages:
        assert await page.evaluate("[document.images.length, document.title]") == [0, "llmgate status"]


async def sign_in(page, key):
    await page.fill("#key", key)
    await page.keyboard.press("Enter")


async def look_up(page, call_id):
    await page.fill("#call-id", call_id)
    await page.keyboard.press("Enter")
    await expect(page.locator("#call")).to_contain_text(call_id)
    return page.locator("#call")


async def test_a_clients_id_shows_why_a_call_waited_on_llama_and_why_one_failed_on_ollama(
    visit, llama_with_tools, ollama
):
    backends = [
        Backend(llama_with_tools.url, name="llama"),
        Backend(ollama.url, name="ollama", models=["short:latest"]),
    ]
    gateway = Gateway(backends, [AUTH])
    async with mounted(gateway) as url, loopback_client(url, headers=WEB) as client:
        page = await visit(url, "ops")
        assert page.url == f"{url}/status"
        endless = chat_body(model="qwen3", stream=True, ignore_eos=True, max_tokens=8000)
        async with client.stream("POST", CHAT, json=endless):
            body = chat_body(model="qwen3", max_tokens=2)
            slow = asyncio.create_task(client.post(CHAT, json=body, headers={"x-request-id": "order/17 slow"}))
            await until(lambda: gateway.waiting)
            call = await look_up(page, "order/17 slow")
            await expect(call.locator(".summary")).to_contain_text("it is waiting for a free slot")
        assert (await slow).status_code == 200
        await expect(call.locator("h2 .badge")).to_have_text("answered")
        await expect(call.locator("li").first).to_contain_text(re.compile("for a free slot.*llama had 1 of 1 slots"))

        tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
        body = chat_body(model="short:latest", tools=tools)
        assert (await client.post(CHAT, json=body, headers={"x-request-id": "order-18"})).status_code == 400
        await look_up(page, "order-18")
        await expect(call.locator(".summary")).to_contain_text("ollama refused the request")
        await expect(call.locator("pre.error").first).to_contain_text("does not support tools")

        colleague = await visit(page.url, "eye", viewport=PHONE)
        await expect(colleague.locator("#call .summary")).to_contain_text("ollama refused the request")
        await expect(colleague.locator("#call")).to_contain_text("Only an admin can read the text of an error.")
        assert "support tools" not in await colleague.content()
        assert await colleague.evaluate(SIDEWAYS) == []


async def test_only_a_full_backend_looks_full_and_the_queue_names_the_model(visit):
    held = Answer(after=1, hold=(release := asyncio.Event()))
    ollamas = [(SimulatedServer([model], kind="ollama", answer=held), {"slots": 4}) for model in ("busy", "calm")]
    vllm = SimulatedServer(["large"], kind="vllm", hardware=Hardware(kv_tokens=10_000), answer=held)
    async with rig(*ollamas, vllm) as test:
        calls = asyncio.gather(*(test.chat(model=model) for model in ["busy"] * 6 + ["calm", "large"]))
        page = await visit(f"{test.url}/status")
        tiles = page.locator("#backends .tile")
        await expect(tiles).to_contain_text(["busy: 4 of 4 slots, full", "calm: 1 of 4 slots", "1 call running"])
        await expect(tiles.locator(".badge")).to_have_text(["full", "ready", "ready"])
        await expect(tiles.nth(1).locator("rect.track")).to_have_count(3)
        await expect(tiles.nth(2)).to_contain_text(re.compile(r"KV memory: (under 1|\d)% of 10,000 tokens"))
        await expect(page.locator("#queue")).to_contain_text("2 waitingbusy: 2 callsFor a free slot.")
        release.set()
        await calls


async def test_the_latency_is_of_the_whole_window(visit):
    status = Status()
    for ago, seconds in [(25, 2.0)] * 9 + [(1, 0.158)]:
        status.observe(Record("id", CHAT, time.time() - ago, status=200, outcome="ok", first_event=seconds))
    async with rig(plugins=[status]) as test:
        page = await visit(f"{test.url}/status")
        section = page.locator("section", has=page.locator("#latency"))
        await expect(section).to_contain_text("last 15 minutes2.0 s median95% within 2.0 s")


async def test_a_first_call_a_failure_a_hang_up_and_an_outage_are_shown(visit):
    server = SimulatedServer()
    async with rig(server, plugins=[{"use": "health", "interval": 0.05, "retry_interval": 0.05}]) as test:
        await test.chat()
        page = await visit(test.url)
        await expect(page.locator("#traffic rect")).to_have_count(1)
        column = await page.locator("#traffic rect").bounding_box()
        assert column["width"] > 10 and column["height"] > 40

        server.script(Refusal(400), Answer(hold=asyncio.Event()))
        await test.chat()
        left = asyncio.create_task(test.chat())
        await until(lambda: len(server.requests) == 3)
        await hang_up(left)
        await until(lambda: len(test.records) == 3)
        (backend,) = test.gateway.pool
        await test.sockets[0].kill()
        await until(lambda: backend.state is State.DOWN)
        await expect(page.locator("#backends")).to_contain_text("It gets no calls until it answers again.")
        await test.sockets[0].start()
        await expect(page.locator("#backends summary")).to_contain_text("Was down until")
        await expect(page.locator("#traffic")).to_contain_text("1 failed (1 caller error), 1 cancelled")
        await expect(page.locator("#traffic rect.bad")).to_have_count(1)

        await page.click("text=1 cancelled")
        await expect(page.locator("#calls tbody tr")).to_contain_text(["The client hung up"])
        await expect(page.locator("#calls tbody tr")).to_have_count(1)
        await page.fill("#search [name=backend]", "other")
        await page.keyboard.press("Enter")
        await expect(page.locator("#calls")).to_have_text("No recent call matches this search.")
        await page.go_back()
        await page.click("#calls td:last-child")
        await expect(page.locator("#call")).to_contain_text("Status499")


async def test_a_selection_and_the_focus_are_kept_under_traffic(visit):
    async with rig(plugins=[{"use": "status", "recent_calls": 2}]) as test:
        page = await visit(f"{test.url}/status")

        async def traffic_is_drawn():
            for _ in range(3):
                await test.chat()
            await expect(page.locator("#traffic .figure")).to_have_text(f"{len(test.records)} ended")

        await traffic_is_drawn()
        await page.locator("#calls td:last-child").first.select_text()
        selected = await page.evaluate("getSelection().toString()")
        await traffic_is_drawn()
        assert await page.evaluate("getSelection().toString()") == selected != ""

        await page.evaluate("getSelection().removeAllRanges()")
        await page.focus("#search button")
        await page.keyboard.press("Tab")
        focused = await page.evaluate("document.activeElement.hash")
        await traffic_is_drawn()
        assert await page.evaluate("document.activeElement.hash") == focused
        assert focused.startswith("#call=req_")

        await (summary := page.locator("#plugins summary", has_text="slots")).press("Enter")
        await traffic_is_drawn()
        await expect(summary).to_be_focused()
        await expect(page.locator("#plugins details[open]")).to_contain_text("slots")
        await expect(page.locator("#calls a").first).to_have_attribute("href", f"#call={test.records[-1].id}")


class Reporter:
    @hookimpl
    def status(self):
        return {MARKUP: [{"job": MARKUP, "done": 3}], "nested": {"list": [1, None, "two"]}}


@pytest.mark.parametrize(
    ("width", "scheme", "background"), [(1280, "light", "244, 245, 248"), (360, "dark", "18, 21, 28")]
)
async def test_names_and_errors_stay_text_and_fit_and_old_data_says_so(visit, width, scheme, background):
    long = [f"{'ci_runner_of_the_platform_team_' * 2}{end}" for end in ("east", "west")]
    keys = [OPS, {"name": MARKUP, "key": "web"}, *({"name": name, "key": name} for name in long)]
    server = SimulatedServer([MARKUP], slots=1, answer=Answer(hold=(release := asyncio.Event())))
    gateway = Gateway([Backend(name=MARKUP, app=server)], [{"use": "auth", "keys": keys}, Reporter()])
    async with mounted(gateway) as url, loopback_client(url) as client:

        def chat(key):
            return client.post(CHAT, json=chat_body(model=MARKUP), headers={"x-api-key": key, "x-request-id": MARKUP})

        page = await visit(f"{url}/status", "ops", viewport={"width": width, "height": 600}, color_scheme=scheme)
        server.script(Refusal(400, MARKUP))
        await chat("web")
        calls = asyncio.gather(*map(chat, [*long, "web", "web"]))
        await expect(page.locator("#queue")).to_contain_text(f"3 waiting{MARKUP}: 3 calls")
        await expect(page.locator("#backends")).to_contain_text(f"{MARKUP}full")
        release.set()
        await calls
        await expect(page.locator("#calls .badge.good")).to_have_count(4)
        for name in long:
            await expect(page.locator("#calls").get_by_text(name, exact=True)).to_be_visible()
        await expect(page.locator("#chain")).to_contain_text("admitslots")
        await expect(page.locator("#plugins")).to_contain_text(f"{MARKUP}jobdone{MARKUP}3")
        await expect(page.locator("body")).to_have_css("background-color", f"rgb({background})")
        assert await page.evaluate(SIDEWAYS) == []

        call = await look_up(page, MARKUP)
        await expect(call).to_contain_text("5 calls have this id.")
        await expect(call.locator("pre.error").first).to_have_text(MARKUP)
        assert await page.evaluate(SIDEWAYS) == []
        await page.evaluate("scrollTo(0, document.body.scrollHeight)")
    await expect(page.locator("#problem")).to_contain_text(re.compile(r"does not answer\. What you see is from \d"))
    await expect(page.locator("#problem")).to_be_in_viewport(ratio=1)
    assert await page.evaluate("scrollY") > 600


async def test_a_bad_key_gets_a_message_and_a_caller_sees_only_its_own_usage(visit):
    keys = [OPS, {"name": "web", "key": "web", "limits": {"calls_per_minute": 5, "tokens_per_day": 1000}}]
    async with rig(plugins=[{"use": "auth", "keys": keys}]) as test:
        used = (await test.chat(headers=WEB | {"x-request-id": "mine"})).json()["usage"]["total_tokens"]
        await test.chat(headers={"x-api-key": "ops", "x-request-id": "theirs"})
        page = await visit(f"{test.url}/status", viewport=PHONE)
        for key, says in (("   ", "Enter a key"), ("cl\u00e9", "only ASCII"), ("wrong", "does not know this key")):
            await sign_in(page, key)
            await expect(page.locator("#login-problem")).to_contain_text(says)
        await sign_in(page, " web ")
        account = page.locator("#account")
        await expect(account).to_contain_text(f"Tokens per day{1000 - used} left{used} of 1,000 used")
        await expect(account).to_contain_text("These sums cover only the 1 call listed below.")
        await expect(account.locator("code")).to_have_text(["mine"])
        await expect(page.locator("#look-up")).to_be_hidden()
        assert await page.evaluate(SIDEWAYS) == []

        await page.click("text=Sign out")
        await expect(page.locator("#login")).to_be_visible()
        assert await page.evaluate("sessionStorage.length") == 0
        await sign_in(page, "ops")
        await page.click("text=My usage")
        await expect(account.locator("code")).to_have_text(["theirs"])
        await expect(account).to_contain_text("No limit or budget applies to you.")


async def test_an_admin_with_the_hosts_login_captures_a_call_and_reads_it(visit):
    gateway = Gateway([Backend(app=SimulatedServer(answer=f"Yes, {MARKUP}"))], [CookieLogin(), AUTH, "capture"])
    async with mounted(gateway) as url, loopback_client(url, headers=WEB) as client:
        page = await visit(f"{url}/status")
        await page.context.add_cookies([{"name": "login", "value": "yes", "url": url}])
        await page.reload()
        await page.click("text=Start capture")
        await expect(page.locator("#capture-result")).to_contain_text("Name the `callers` or the `models`")
        await page.fill("#start-capture [name=callers]", "web, other")
        await page.click("text=Start capture")
        await expect(page.locator("#capturing")).to_contain_text("from web, other to any model")

        await client.post(CHAT, json=chat_body("A secret?"), headers={"x-request-id": "seen"})
        call = await look_up(page, "seen")
        await page.click("text=Show what was captured")
        await expect(call.locator("pre")).to_contain_text(["A secret?", f"Yes, {MARKUP}"])

        viewer = await visit(page.url, "eye")
        await expect(viewer.locator("#call .summary")).to_be_visible()
        await expect(viewer.locator("[data-action=showCaptured], [data-action=stopCapture]")).to_have_count(0)

        await page.click("#capturing button")
        await expect(page.locator("#capturing")).to_be_empty()
        await page.click("text=Overview")
        page.once("dialog", lambda dialog: dialog.accept())
        await page.click("text=Delete all that was captured")
        await expect(page.locator("#capture-result")).to_contain_text("is deleted")
        await look_up(page, "seen")
        await page.click("text=Show what was captured")
        await expect(call).to_contain_text("has expired or been deleted")


@pytest.mark.parametrize(("plugins", "says"), [([], "No call with this id"), (off("calls"), "plugin is disabled")])
async def test_a_call_that_cannot_be_shown_says_why(visit, plugins, says):
    async with rig(plugins=plugins) as test:
        page = await visit(f"{test.url}/status#call=../status")
        await expect(page.locator("#call")).to_contain_text(says)
