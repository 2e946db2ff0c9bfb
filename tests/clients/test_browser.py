import contextlib

from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount

from llmgate import Backend, Caller, Gateway, hookimpl
from llmgate.testing import DEFAULT_ANSWER, Recorder, SimulatedServer, serve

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
