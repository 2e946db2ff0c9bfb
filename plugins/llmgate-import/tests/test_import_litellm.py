from llmgate import Gateway
from llmgate.testing import Refusal, SimulatedServer, chat_body, loopback_client, serve


async def test_an_imported_file_serves_with_its_key_aliases_settings_fallbacks_and_wildcards(imported):
    seen = []

    def answering(step):
        return lambda request: seen.append(request) or step

    main = SimulatedServer(["big", "other"], kind="openai", api_key="main_key", answer=answering("main"))
    spare = SimulatedServer(["claude-x"], kind="anthropic", api_key="anthropic_api_key", answer=answering("spare"))
    broken = SimulatedServer(["big"], kind="openai", answer=Refusal(500))
    async with serve(main, lifespan="off") as a, serve(spare, lifespan="off") as b, serve(broken, lifespan="off") as c:
        result = imported(f"""
            model_list:
              - model_name: chat
                litellm_params: &main
                  model: openai/big
                  api_base: {a.url}/v1
                  api_key: os.environ/MAIN_KEY
                  temperature: 0.25
                  extra_body: {{top_k: 7}}
                  additional_drop_params: [seed]
              - {{model_name: "any/*", litellm_params: {{<<: *main, model: "openai/*", temperature: 0.5}}}}
              - {{model_name: flaky, litellm_params: {{model: openai/big, api_base: "{c.url}/v1", api_key: none}}}}
              - {{model_name: spare, litellm_params: {{model: claude-x, api_base: "{b.url}"}}}}
            router_settings:
              num_retries: 0
              model_group_alias: {{gpt: chat}}
              fallbacks: [{{flaky: [spare]}}]
            general_settings: {{master_key: os.environ/MASTER}}
        """)
        assert result.lost == set()
        async with serve(Gateway.from_toml(result.file)) as front, loopback_client(front.url) as client:

            async def ask(model, key="master", **fields):
                body = chat_body() | {"model": model} | fields
                reply = await client.post("/v1/chat/completions", json=body, headers={"x-api-key": key})
                return reply.json()["choices"][0]["message"]["content"] if reply.is_success else reply.status_code

            assert await ask("chat", key="wrong") == 401
            assert await ask("gpt", seed=1) == "main"
            assert [seen[-1].get(key) for key in ("model", "temperature", "top_k", "seed")] == ["big", 0.25, 7, None]
            assert await ask("chat", temperature=1) == "main" and seen[-1]["temperature"] == 1
            assert await ask("any/other") == "main"
            assert (seen[-1]["model"], seen[-1]["temperature"]) == ("other", 0.5)
            assert await ask("other") == 404
            assert await ask("flaky") == "spare"


def test_deployments_of_one_name_keep_their_own_limits_prices_and_settings(imported):
    result = imported("""
        credential_list:
          - {credential_name: eu, credential_values: {api_base: "https://eu.example.com/", api_version: 2024-10-21}}
        model_list:
          - model_name: chat
            litellm_params:
              {model: azure/dep, litellm_credential_name: eu, rpm: 60, tpm: 9000, weight: 3, order: 1, timeout: 30,
               max_parallel_requests: 4, input_cost_per_token: 1e-7, output_cost_per_token: 0.00000029, top_p: 0.5}
            model_info: {max_input_tokens: 8000, access_groups: [ml]}
          - {model_name: chat, litellm_params: {model: groq/org/small, order: 2}}
    """)
    assert result.lost == set()
    assert result.backends["chat"] == {
        "name": "chat", "url": "https://eu.example.com/openai/deployments/dep", "kind": "azure",
        "api_key": "${AZURE_API_KEY}", "query": {"api-version": "2024-10-21"}, "models": {"chat": "dep"}, "slots": 4,
        "calls_per_minute": 60, "tokens_per_minute": 9000, "context": 8000, "first_byte_timeout": 30, "weight": 3,
    }  # fmt: skip
    assert result.backends["groq"]["models"] == {"chat": "org/small"}
    assert result.backends["groq"]["overflow_after"] == 0
    assert result.plugins["ledger"]["backends"] == {"chat": {"prices": {"chat": {"input": 0.1, "output": 0.29}}}}
    assert result.plugins["params"]["backends"] == {"chat": {"defaults": {"top_p": 0.5}}}
    assert result.config["teams"] == {"ml": {"models": ["chat"]}}
    assert "llmgate-ledger" in result.section("Install")


def test_what_is_not_carried_is_listed_by_its_path_and_in_the_comments(imported):
    result = imported("""
        model_list:
          - {model_name: a, litellm_params: {model: bedrock/x}}
          - {model_name: b, litellm_params: {model: gpt-4o, rpm: lots, stream: true, novel: 1, extra_body: {x: null}}}
          - {model_name: c, litellm_params: {model: gpt-4o, novel: 1, seed: 1, seed: 2}}
          - {model_name: d, litellm_params: {model: gpt-4o}, model_info: {blocked: true}}
        litellm_settings: {fallbacks: [{b: [a, c]}], content_policy_fallbacks: [{b: [c]}]}
        guardrails: [{guardrail_name: pii}]
    """)
    assert result.lost == {
        *("model_list[0]", "model_list[3]", "model_list[1-2].litellm_params.novel", "guardrails"),
        *(f"model_list[1].litellm_params.{key}" for key in ("rpm", "stream", "extra_body.x")),
        *("model_list[2].litellm_params.seed", "litellm_settings.fallbacks[0].b[0]"),
        "litellm_settings.content_policy_fallbacks",
    }
    assert all(f"#       {path}\n" in result.text for path in result.lost)
    assert result.plugins["failover"]["fallbacks"] == {"b": ["c"]}


def test_fallbacks_follow_chains_defaults_and_wildcards(imported):
    result = imported("""
        model_list:
          - {model_name: a, litellm_params: {model: gpt-4o}}
          - {model_name: b, litellm_params: {model: gpt-4.1}}
          - {model_name: long, litellm_params: {model: gemini/pro}}
          - {model_name: "groq/*", litellm_params: {model: "groq/*"}}
        litellm_settings:
          fallbacks: [{a: [b]}]
          default_fallbacks: [groq/x]
          context_window_fallbacks: [{a: [long]}]
    """)
    assert result.plugins["failover"]["fallbacks"] == {
        "a": ["b", "groq/x", "long"],
        "b": ["groq/x"],
        "long": ["groq/x"],
    }
    assert {"groq/x": "x"} in [backend.get("models") for backend in result.backends.values()]
    assert "litellm_settings.context_window_fallbacks[0]" in result.changed


def test_no_literal_secret_is_printed(imported):
    result = imported("""
        environment_variables: {GROQ_API_KEY: hush1, OTHER: hush2}
        model_list:
          - {model_name: a, litellm_params: {model: groq/x}}
          - model_name: b
            litellm_params:
              model: openai/x
              api_base: https://me:hush3@example.com/v1?key=hush4&region=eu
              api_key: hush5
              extra_headers: {X-Custom: hush6, X-Title: shown}
              extra_body: {search: {api_key: hush7}}
              aws_secret_access_key: hush8
        router_settings: {redis_host: cache, redis_password: hush9}
        general_settings: {master_key: hush10, database_url: "postgres://me:hush@11@db/x?schema=public"}
    """)
    assert "hush" not in result.text + result.report
    assert result.plugins["keys"]["url"] == "postgresql://me:${LLMGATE_DATABASE_SECRET}@db/x"
    assert result.plugins["redis"]["url"] == "redis://:${LLMGATE_REDIS_PASSWORD}@cache:6379"
    assert result.backends["openai"]["headers"] == {"X-Custom": "${LLMGATE_B_X_CUSTOM}", "X-Title": "shown"}
    assert "GROQ_API_KEY: its value is in environment_variables.GROQ_API_KEY" in result.report
    assert "LLMGATE_MASTER_KEY: its value is in general_settings.master_key" in result.report


def test_a_file_with_another_sign_in_gives_a_gateway_that_authenticates(imported):
    result = imported("general_settings: {custom_auth: my.check}")
    assert result.plugins["auth"]["keys"][0]["key"] == "${LITELLM_MASTER_KEY}"


def test_included_lists_are_appended_and_other_sections_replaced(imported, tmp_path):
    (tmp_path / "more.yaml").write_text(
        "include: [config.yaml]\nrouter_settings: {timeout: 9, novel: 1}\n"
        "model_list: [{model_name: b, litellm_params: {model: xai/b}}]"
    )
    result = imported("""
        include: [more.yaml]
        router_settings: {num_retries: 5}
        model_list: [{model_name: a, litellm_params: {model: xai/a}}]
    """)
    assert (result.backends["xai"]["models"], result.config["timeouts"]) == (["a", "b"], {"first_byte": 9})
    assert result.lost == {"router_settings", "more.yaml:router_settings.novel"}


def test_text_stays_text(imported):
    result = imported(r"""
        model_list:
          - model_name: "a\"\n[é${X}"
            litellm_params: {model: xai/m, stop: ["${HOME}", "$${", "\x7f\\"], "x\nopen = true\x1b": 1}
    """)
    name = 'a"\n[é${X}'
    assert result.filled["plugins"][0]["models"] == {name: {"defaults": {"stop": ["${HOME}", "$${", "\x7f\\"]}}}
    assert "open" not in result.config and len(result.lost) == 1


async def test_a_later_order_is_used_only_when_the_first_fails(imported):
    first = SimulatedServer(kind="openai", answer=lambda request: Refusal(500) if "fail" in str(request) else "first")
    async with serve(first, lifespan="off") as a, serve(SimulatedServer(answer="second"), lifespan="off") as b:
        result = imported(f"""
            model_list:
              - {{model_name: sim, litellm_params: {{model: hosted_vllm/sim, api_base: "{b.url}/v1", order: 2}}}}
              - {{model_name: sim, litellm_params: {{model: hosted_vllm/sim, api_base: "{a.url}/v1", order: 1}}}}
        """)
        async with serve(Gateway.from_toml(result.file)) as front, loopback_client(front.url) as client:
            for text, answer in (("one", "first"), ("two", "first"), ("fail", "second")):
                body = chat_body() | {"messages": [{"role": "user", "content": text}]}
                reply = await client.post("/v1/chat/completions", json=body)
                assert reply.json()["choices"][0]["message"]["content"] == answer


def test_an_entry_goes_where_litellm_would_send_it(imported):
    result = imported("""
        environment_variables: {OPENAI_BASE_URL: "http://proxy.test/v1"}
        general_settings: {master_key: sk-1234}
        model_list:
          - {model_name: o, litellm_params: {model: openai/gpt, api_key: sk-1234, extra_body: {api_key: 987654321}}}
          - {model_name: c, litellm_params: {model: anthropic/claude}}
          - {model_name: z, litellm_params: {model: azure/gpt, api_base: "http://z.test/openai/deployments/prod-eu"}}
          - {model_name: l, litellm_params: {model: ollama_chat/m, num_ctx: 32768}}
    """)
    o, c, z, _ = result.backends.values()
    assert (o["url"], c["url"].partition(":-")[0]) == ("${OPENAI_BASE_URL}", "${ANTHROPIC_API_BASE")
    assert z["models"] == {"z": "prod-eu"} and "987654321" not in result.text
    assert result.plugins["auth"]["keys"][0]["key"] == "${LLMGATE_MASTER_KEY}" != o["api_key"]
    assert "model_list[3].litellm_params.num_ctx" in result.changed
