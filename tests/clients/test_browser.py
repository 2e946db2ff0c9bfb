import asyncio
import contextlib

import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount

from llmgate import Backend, Caller, Gateway, hookimpl
from llmgate.testing import DEFAULT_ANSWER, Answer, Recorder, SimulatedServer, chat_body, loopback_client, serve, until

MARKUP = '<img src=x onerror="document.title=1">'

# Every way that a page has to make a request, with the visitor's cookie. Returns what it could read.
EVERY_WAY = """async ([url, body]) => {
    const read = [], chat = url + "/v1/chat/completions", post = { method: "POST", body, credentials: "include" };
    for (const [target, options] of [
        [chat, { ...post, headers: { "content-type": "application/json" } }],
        [chat, post],
        [chat, { ...post, mode: "no-cors", referrerPolicy: "no-referrer" }],
        [url + "/v1/models", { credentials: "include" }],
        [url + "/admin/status", { credentials: "include" }],
        [url + "/admin/backends/backend-1/drain", { ...post, mode: "no-cors" }],
    ]) read.push(await fetch(target, options).then((reply) => reply.text(), () => ""));
    document.body.innerHTML = `<iframe name=f></iframe><form method=post enctype=text/plain target=f><input></form>`;
    const [frame, form] = document.body.children;
    Object.assign(form[0], { name: body.slice(0, -1) + ',"a":"', value: '"}' });
    form.action = chat;
    await new Promise((done) => { frame.onload = done; form.submit(); });
    return read;
}"""


class CookieLogin:
    @hookimpl
    def authenticate(self, call):
        return Caller("visitor", admin=True) if "login=yes" in call.headers.get("cookie", "") else None


@contextlib.asynccontextmanager
async def mounted(gateway):
    async with serve(Starlette(routes=[Mount("/llm", gateway)], lifespan=gateway.lifespan)) as host:
        yield f"{host.url}/llm"


async def test_only_a_listed_origin_can_spend_or_read_the_pool_even_with_the_hosts_cookie(browser):
    server, recorder, blank = SimulatedServer(), Recorder(), HTMLResponse("<body>")
    async with serve(blank, lifespan="off") as listed, serve(blank, lifespan="off") as other:
        gateway = Gateway([Backend(app=server)], [CookieLogin(), recorder], origins=[listed.url])
        async with mounted(gateway) as url:
            page = await browser.new_page()
            # Cookies ignore ports, so both pages can send this one.
            await page.context.add_cookies([{"name": "login", "value": "yes", "url": other.url}])
            arguments = [url, '{"model":"sim","messages":[]}']

            await page.goto(other.url)
            assert await page.evaluate(EVERY_WAY, arguments) == [""] * 6
            assert (len(server.requests), recorder.records, [b.state for b in gateway.pool]) == (0, [], ["ready"])

            await page.goto(listed.url)
            read = await page.evaluate(EVERY_WAY, arguments)
            assert DEFAULT_ANSWER in read[0]
            assert '"sim"' in read[3]
            assert [record.caller for record in recorder.records[:2]] == ["visitor"] * 2


class Reporter:
    @hookimpl
    def status(self):
        return {MARKUP: [{"job": MARKUP, "done": 3}], "nested": {"list": [1, None, "two"]}}


@pytest.mark.parametrize(
    ("width", "scheme", "background"), [(1280, "light", "244, 245, 248"), (360, "dark", "18, 21, 28")]
)
async def test_the_status_page_is_live_when_mounted_and_keeps_names_as_text(browser, width, scheme, background):
    server = SimulatedServer([MARKUP], slots=1, answer=Answer(hold=(release := asyncio.Event())))
    keys = [{"name": MARKUP, "key": "web"}, {"name": "ops", "key": "ops", "admin": True}]
    gateway = Gateway([Backend(name=MARKUP, app=server)], [{"use": "auth", "keys": keys}, Reporter()])
    page = await browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
    asked, problems = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: problems.append(error))
    expect.set_options(timeout=30_000)
    async with mounted(gateway) as url, loopback_client(url, headers={"x-api-key": "web"}) as client:
        await page.goto(f"{url}/status")
        for key, part, says in (("web", "#problem", "or an admin's key"), ("ops", "#backends", "0 of 1 slots")):
            await page.fill("#key", key)
            await page.keyboard.press("Enter")
            await expect(page.locator(part)).to_contain_text(says)

        calls = asyncio.gather(*(client.post("/v1/chat/completions", json=chat_body(model=MARKUP)) for _ in range(3)))
        await expect(page.locator("#queue")).to_contain_text(f"2 waiting{MARKUP}2")
        await expect(page.locator("#backends")).to_contain_text(f"1 of 1 slots \u00b7 {MARKUP}")
        release.set()
        await calls
        await expect(page.locator("#calls tr")).to_have_count(4)
        await expect(page.locator("#calls")).to_contain_text("first to free a slot")
        await expect(page.locator("#reuse path, #latency path")).to_have_count(3)
        await expect(page.locator("#chain")).to_contain_text("admitslots")
        await expect(page.locator("#plugins")).to_contain_text(f"{MARKUP}jobdone{MARKUP}3")
        await expect(page.locator("body")).to_have_css("background-color", f"rgb({background})")
        assert await page.evaluate("[document.images.length, document.documentElement.scrollWidth]") == [0, width]

        await page.reload()
        await expect(page.locator("#backends")).to_contain_text(MARKUP)
        await until(lambda: not server.active)
    await expect(page.locator("#problem")).to_contain_text("does not answer")
    assert (set(asked), problems) == ({f"{url}/status", f"{url}/admin/status"}, [])
