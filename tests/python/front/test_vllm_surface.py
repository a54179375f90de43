"""vLLM's smaller routes, server flags and metrics, on one server that speaks TLS."""

import shutil
import socket
import ssl
from itertools import islice

import httpx
import openai
import pytest
from certificates import certify
from harness import TARGET, Server, device_flags, events_of, eventually, user

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificates")

CHAT, KEY = "/v1/chat/completions", {"Authorization": "Bearer key"}
# The series that the panels of vLLM's examples/observability/prometheus_grafana/grafana.json query.
DASHBOARD = (
    *("prompt_tokens_total", "generation_tokens_total", "request_success_total"),
    *("e2e_request_latency_seconds_bucket", "inter_token_latency_seconds_bucket", "time_to_first_token_seconds_bucket"),
    *("request_time_per_output_token_seconds_bucket", "request_prompt_tokens_bucket"),
    *("request_generation_tokens_bucket", "request_max_num_generation_tokens_sum", "request_queue_time_seconds_sum"),
    *("request_prefill_time_seconds_sum", "request_decode_time_seconds_sum"),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tls")


def trust(folder, *, as_client=True):
    context = ssl.create_default_context(cafile=folder / "server.pem")
    if as_client:
        context.load_cert_chain(folder / "client.pem", folder / "client.key")
    return context


@pytest.fixture(scope="module")
def server(folder):
    (certificate, key), (client_certificate, _) = certify(folder, "server"), certify(folder, "client")
    flags = ["--ssl-certfile", certificate, "--ssl-keyfile", key, "--enable-ssl-refresh", "--api-key", "key"]
    flags += ["--ssl-ca-certs", client_certificate, "--ssl-cert-reqs", 2, "--served-model-name", "org/mini"]
    flags += ["--root-path", "/llm", "--disable-access-log-for-endpoints", "/ping", "--max-num-queued-reqs", 3]
    flags += ["--enable-force-include-usage", "--return-tokens-as-token-ids", "--max-num-batched-tokens", 64]
    with Server(TARGET, *flags, *device_flags("cpu")) as running:
        running.http.close()
        running.http = httpx.Client(base_url=running.url, verify=trust(folder), headers=KEY, timeout=120)
        yield running


def ask(server, text, **fields):
    return server.http.post(CHAT, json={"messages": user(text), "temperature": 0, "max_tokens": 8} | fields)


def test_health_and_version(server):
    asked = [("HEAD", "/health"), ("GET", "/ping"), ("POST", "/ping"), ("GET", "/llm/health"), ("GET", "/version")]
    answers = [server.http.request(*each, headers={"Authorization": ""}) for each in asked]
    assert [answer.status_code for answer in answers] == [200] * len(asked)
    assert answers[-1].json()["version"]
    server.wait_for_log("GET /version")
    assert "/ping HTTP" not in server.log


def test_a_model_by_name_and_a_count_of_tokens(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", http_client=server.http)
    assert client.models.retrieve("org/mini") == client.models.list().data[0]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    fields = {"model": "org/mini", "input": "Hi", "tools": [{"type": "function", "name": "f"}]}
    used = client.responses.create(**fields, max_output_tokens=1).usage.input_tokens
    assert client.responses.input_tokens.count(**fields).input_tokens == used
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.input_tokens.count(**fields, previous_response_id="resp_1")
    for method, path in (("GET", "/v1/models/org/mini"), ("POST", "/v1/responses/input_tokens")):
        for prefix in ("", "/llm"):
            assert server.http.request(method, prefix + path, headers={"Authorization": ""}).status_code == 401


def test_a_long_prefill_reports_its_progress_and_a_reset_empties_the_prefix_cache(server):
    def read():
        *chunks, last = events_of(ask(server, "one two three " * 60, stream=True, return_progress=True))
        return [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk], last["usage"]

    progress, usage = read()
    assert [each["processed"] for each in progress] == list(range(64, usage["prompt_tokens"], 64)) != []
    assert {(each["total"], each["cache"]) for each in progress} == {(usage["prompt_tokens"], 0)}
    assert read()[1]["prompt_tokens_details"]["cached_tokens"] > 64
    assert server.http.post("/reset_prefix_cache", headers={"Authorization": ""}).status_code == 401
    assert server.http.post("/reset_prefix_cache", headers={"Origin": "https://other.example"}).status_code == 403
    eventually(lambda: server.http.post("/reset_prefix_cache").json() == {"success": True})
    assert read()[1]["prompt_tokens_details"]["cached_tokens"] == 0


def test_the_prefix_cache_is_not_reset_under_a_running_request_unless_asked(server):
    body = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    before = server.metric("generation_tokens_total")
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        next(lines := response.iter_lines())
        assert server.http.post("/reset_prefix_cache").json() == {"success": False}
        assert server.http.post("/reset_prefix_cache?reset_running_requests=true").json() == {"success": True}
        assert ask(server, "Hi", n=3).status_code == 429
        # Read past the tokens that were already on their way at the reset.
        count = int(server.metric("generation_tokens_total") - before) + 10
        assert sum('"choices"' in line for line in islice(filter(None, lines), count)) == count
    eventually(lambda: server.metric("num_requests_running") == 0)


def test_every_panel_of_vllm_s_dashboard_gets_its_series(server):
    def sums():
        times = [f"request_{part}_time_seconds" for part in ("queue", "prefill", "decode")]
        lengths = [f"request_{part}_tokens" for part in ("prompt", "generation", "max_num_generation")]
        return [server.metric(f"{name}_sum") for name in (*lengths, *times, "e2e_request_latency_seconds")]

    before = sums()
    answer = ask(server, "Count from 3 to 40.", n=2, logprobs=True).json()
    *lengths, queue, prefill, decode, whole = (now - then for now, then in zip(sums(), before, strict=True))
    assert lengths == [2 * answer["usage"]["prompt_tokens"], 16, 8]
    assert min(queue, prefill, decode) > 0
    assert queue + prefill + decode == pytest.approx(whole)
    assert all(server.metric(name) > 0 for name in DASHBOARD)
    assert answer["choices"][0]["logprobs"]["content"][0]["token"].startswith("token_id:")


def test_only_a_client_with_tls_and_its_own_certificate_is_served(server, folder):
    assert server.url.startswith("https://")
    for url, verify in ((server.url.replace("https", "http"), True), (server.url, trust(folder, as_client=False))):
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{url}/health", verify=verify, trust_env=False)
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)):  # a handshake that never begins
        assert httpx.get(f"{server.url}/health", verify=trust(folder), trust_env=False).status_code == 200


def test_a_renewed_certificate_is_used_once_it_is_whole(server, folder):
    def health(context):
        return httpx.get(f"{server.url}/health", verify=context, trust_env=False).status_code

    earlier = trust(folder)
    files = {path: path.read_bytes() for path in folder.glob("server.*")}
    (folder / "server.pem").write_text("half written")
    assert health(earlier) == 200
    certify(folder, "server")
    assert health(trust(folder)) == 200
    for path, content in files.items():  # the other tests' client trusts only the first certificate
        path.write_bytes(content)
    assert health(earlier) == 200
