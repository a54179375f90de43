"""Access control, and the isolation of cached prompts between API keys."""

import socket

import pytest
from ampflash.api.options import ServerOptions
from ampflash.api.origins import OriginPolicy
from harness import TARGET, Server, counting, run, user

MACHINE = socket.gethostname()
TEXT = f"The code is {counting(100, 130)}."
# By route: a body, and the path to the count of reused tokens in the answer's usage.
ROUTES = {
    "/v1/completions": ({"prompt": TEXT}, ["prompt_tokens_details", "cached_tokens"]),
    "/v1/chat/completions": ({"messages": user(TEXT)}, ["prompt_tokens_details", "cached_tokens"]),
    "/v1/responses": ({"input": TEXT}, ["input_tokens_details", "cached_tokens"]),
    "/v1/messages": ({"messages": user(TEXT)}, ["cache_read_input_tokens"]),
}


@pytest.fixture(scope="module")
def guarded():
    flags = ["--api-key", "a", "b", "--allowed-origins", '["https://Chat.example:443/"]']
    with Server(TARGET, "--device", "cpu", *flags) as server:
        yield server


def reused(server, path, headers, salt):
    body, steps = ROUTES[path]
    limits = {"max_tokens": 1, "max_output_tokens": 1, "cache_salt": salt}
    value = server.http.post(path, json=body | limits, headers=headers).json()["usage"]
    for step in steps:
        value = value[step]
    return value


@pytest.mark.parametrize("path", ROUTES)
def test_a_key_reuses_its_own_prompts_and_no_others(guarded, path):
    assert reused(guarded, path, {"Authorization": "Bearer a"}, path) == 0
    assert reused(guarded, path, {"x-api-key": "a"}, path) > 32
    assert reused(guarded, path, {"Authorization": "Bearer b"}, path) == 0
    assert reused(guarded, path, {"Authorization": "Bearer b"}, path) > 32


def test_no_salt_reaches_another_keys_cache(guarded):
    assert reused(guarded, "/v1/completions", {"x-api-key": "a"}, None) == 0
    for salt in (None, "0", "0:", ":", "a", "a:", "x" * 1024):
        assert reused(guarded, "/v1/completions", {"x-api-key": "b"}, salt) == 0


@pytest.mark.parametrize(
    ("origin", "host", "admitted"),
    [
        (None, "host.docker.internal:8000", True),
        (None, "ampflash:8000", True),
        (None, "llm.example", True),
        ("http://localhost:3000", "127.0.0.1:8000", True),
        ("http://127.0.0.2:3000", "192.168.1.5:8000", True),
        ("https://[::1]", "localhost:8000", True),
        ("http://tauri.localhost", "localhost:8000", True),
        ("tauri://localhost", "localhost:8000", True),
        ("http://192.168.1.5:8000", "192.168.1.5:8000", True),
        ("http://192.168.1.5", "192.168.1.5:80", True),
        ("http://[fd00::5]:8000", "[fd00::5]:8000", True),
        ("http://0.0.0.0:8000", "0.0.0.0:8000", True),
        (f"http://{MACHINE}:8000", f"{MACHINE}:8000", True),
        ("http://192.168.1.5:3000", "192.168.1.5:8000", False),
        ("http://192.168.1.6:8000", "192.168.1.5:8000", False),
        ("http://other.example", "127.0.0.1:8000", False),
        ("http://rebound.example:8000", "rebound.example:8000", False),
        ("https://rebound.example:8000", "rebound.example:8000", False),
        ("http://127.0.0.1.other.example:8000", "127.0.0.1.other.example:8000", False),
        ("http://localhost.other.example", "localhost:8000", False),
        ("http://notlocalhost", "localhost:8000", False),
        ("http://localhost@other.example", "localhost:8000", False),
        ("null", "localhost:8000", False),
        ("", "localhost:8000", False),
        ("http://[", "[", False),
    ],
)
def test_which_pages_may_call(origin, host, admitted):
    headers = {"host": host} | ({} if origin is None else {"origin": origin})
    for listed, expected in (([], admitted), (["https://chat.example"], admitted), (["*"], True)):
        options = ServerOptions(served_model_name=["m"], host="0.0.0.0", allowed_origins=listed)
        assert OriginPolicy(options).admits(headers) == expected


@pytest.mark.parametrize(
    ("origin", "site", "admitted"),
    [
        ("https://llm.example", "same-origin", True),
        ("https://ui.llm.example", "same-site", False),
        ("https://other.example", "cross-site", False),
        ("http://rebound.example", "same-origin", False),
    ],
)
def test_the_own_page_works_behind_a_proxy_with_a_certificate(origin, site, admitted):
    headers = {"origin": origin, "sec-fetch-site": site, "host": "127.0.0.1:8000"}
    assert OriginPolicy(ServerOptions(served_model_name=["m"])).admits(headers) == admitted


def test_a_foreign_page_is_refused_before_any_work(guarded):
    before = guarded.metric("prompt_tokens_total")
    headers = {"Origin": "https://other.example", "Content-Type": "text/plain", "x-api-key": "a"}
    answers = {path: guarded.http.post(path, json=body, headers=headers) for path, (body, _) in ROUTES.items()}
    asking = guarded.http.options("/v1/messages", headers=headers | {"Access-Control-Request-Method": "POST"})
    for answer in (*answers.values(), asking, guarded.http.get("/metrics", headers=headers)):
        assert (answer.status_code, answer.headers.get("access-control-allow-origin")) == (403, None)
        assert "--allowed-origins" in answer.json()["error"]["message"]
    assert answers["/v1/messages"].json()["error"]["type"] == "permission_error"
    assert guarded.metric("prompt_tokens_total") == before
    assert guarded.log.count("'https://other.example' may not call") == 1


def test_the_page_loads_under_any_name_so_that_it_can_show_the_refusal(guarded):
    headers = {"Origin": "http://box.example", "Host": "box.example"}
    assert [guarded.http.get(path, headers=headers).status_code for path in ("/page.js", "/health")] == [200, 403]


def test_a_listed_page_may_call_and_read(guarded):
    headers = {"Origin": "https://chat.example", "x-api-key": "a"}
    asking = headers | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    for answer in (
        guarded.http.options("/tokenize", headers=asking),
        guarded.http.post("/tokenize", json={"prompt": "Hi"}, headers=headers),
    ):
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, "*")


def test_a_listed_origin_that_no_page_can_have_stops_the_start():
    result = run("serve", TARGET, "--allowed-origins", '["chat.example"]')
    assert result.returncode != 0
    assert "'chat.example' is not an origin" in result.stderr
