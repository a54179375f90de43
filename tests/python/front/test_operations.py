"""Tests running a server: logs, metrics, API keys, disconnects and signals."""

import json
import re
import shlex
import signal
import socket
from contextlib import ExitStack, suppress

import anthropic
import httpx
import openai
import pytest
from harness import CASES, CHECKOUT, SPECULATORS, TARGET, Server, counting, device_flags, eventually, user

BACK_ENDS = ["FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "TREE_ATTN"]
COUNT = CASES["count-short"]
# A request that takes seconds on any device. Its tokens are random, so no draft is accepted.
LONG = {"prompt": "Hi", "max_tokens": 4000, "temperature": 100, "ignore_eos": True, "n": 4}


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_two_card_vllm_command_runs_whatever_attention_back_end_it_names(tmp_path, device, back_end):
    model, drafter = "models/gemma-4-31B-it-int4-AutoRound", "models/gemma-4-31B-it-speculator-dflash"
    (tmp_path / "models").mkdir()
    (tmp_path / model).symlink_to(TARGET)
    (tmp_path / drafter).symlink_to(SPECULATORS)
    command = (
        f"--model {model} --tensor-parallel-size 2 --disable-custom-all-reduce --attention-backend {back_end} "
        f"""--speculative-config '{{"method":"dflash","model":"{drafter}","num_speculative_tokens":8}}'"""
    )
    placement = ["--devices", "0,0"] if device == "cuda" else []
    with Server(*shlex.split(command), *placement, *device_flags(device), cwd=tmp_path) as server:
        with server.openai() as client:
            answer = client.chat.completions.create(model=model, messages=COUNT["messages"], temperature=0)
        assert answer.choices[0].message.content == COUNT["targets"]["target-autoround"]["content"]
        assert server.metric("spec_decode_num_drafts_total") == len(
            COUNT["drafters"]["drafter-speculators"]["accepted"]
        )
        assert server.url.startswith("http://127.0.0.1:")
        assert f"{back_end} was named; ampflash's own kernels serve" in server.log
        assert "num_speculative_tokens is clamped from 8 to 7" in server.log


def test_the_start_up_lines_that_scripts_parse(server):
    for phrase in (
        r"non-default args: \{",
        r"Model loading took [\d.]+ GiB memory",
        r"Available KV cache memory: [\d.]+ GiB",
        r"GPU KV cache size: \d{1,3}(,\d{3})+ tokens",
        r"Maximum concurrency for 4,096 tokens per request: \d+\.\d\dx",
        r"the longest that fits: 4,096",
        r"embedding scale is 16\. Tokens a round in the probe: [\d.]+ at scale 16, [\d.]+ at scale 1\.",
    ):
        assert re.search(phrase, server.log), server.log


def test_metrics_and_status_lines_count_what_the_reference_does(device):
    accepted = COUNT["drafters"]["drafter-speculators"]["accepted"]
    drafter = json.dumps({"model": str(SPECULATORS), "num_speculative_tokens": 7})
    with Server(TARGET, "--speculative-config", drafter, *device_flags(device)) as server:
        server.http.post("/v1/chat/completions", json={"messages": COUNT["messages"], "temperature": 0})
        assert server.metric("prompt_tokens_total", model_name=str(TARGET)) == len(COUNT["prompt_token_ids"])
        assert server.metric("generation_tokens_total") == len(COUNT["targets"]["target-autoround"]["token_ids"])
        assert server.metric("request_success_total", finished_reason="stop") == 1
        assert server.metric("time_to_first_token_seconds_count") == 1
        assert server.metric("spec_decode_num_drafts_total") == len(accepted)
        assert server.metric("spec_decode_num_draft_tokens_total") == 7 * len(accepted)
        assert server.metric("spec_decode_num_accepted_tokens_total") == sum(accepted)
        reached = [sum(count > position for count in accepted) for position in range(7)]
        assert [
            server.metric("spec_decode_num_accepted_tokens_per_pos_total", position=str(p)) for p in range(7)
        ] == reached

        assert server.metric("prefix_cache_queries_total") == len(COUNT["prompt_token_ids"])
        assert server.metric("prefix_cache_hits_total") == server.metric("num_preemptions_total") == 0
        assert server.metric("inter_token_latency_seconds_count") == len(accepted)
        assert server.metric("e2e_request_latency_seconds_count", engine="0") == 1

        # Going idle logs the line. The periodic one would come only after ten seconds.
        line = server.wait_for_log(r"SpecDecoding metrics: (.*)", seconds=3)[1]
        assert line.startswith(f"Mean acceptance length: {1 + sum(accepted) / len(accepted):.2f}, Accepted throughput")
        assert f"Per-position acceptance rate: {', '.join(f'{n / len(accepted):.3f}' for n in reached)}, Avg" in line
        assert re.search(r"Avg generation throughput: [\d.]+ tokens/s.* GPU KV cache usage: 0\.0%", server.log)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(server, stream):
    finished = server.metric("request_success_total")
    body = json.dumps(LONG | {"stream": stream})
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: server.metric("num_requests_running") == 4)
    eventually(lambda: server.metric("num_requests_running") == server.metric("kv_cache_usage_perc") == 0, seconds=5)
    assert server.metric("request_success_total") == finished


def test_a_full_queue_says_when_to_retry(server):
    body = LONG | {"prompt": ["Hi"] * 8, "n": 128, "stream": True}
    with ExitStack() as streams:
        for _ in range(4):
            streams.enter_context(server.http.stream("POST", "/v1/completions", json=body))
        response = server.http.post("/v1/completions", json={"prompt": "Hi"})
        assert (response.status_code, response.headers["retry-after"]) == (429, "5")
    eventually(lambda: server.metric("num_requests_running") == server.metric("num_requests_waiting") == 0)
    assert server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).status_code == 200


def test_the_api_key_guards_all_but_health_metrics_and_the_page():
    with Server(TARGET, "--device", "cpu", "--served-model-name", "m", env={"VLLM_API_KEY": "sesame"}) as server:
        assert [server.http.get(path).status_code for path in ("/health", "/metrics", "/v1/models")] == [200, 200, 401]
        page = server.http.get("/")
        assert page.headers["content-security-policy"].startswith("default-src 'self'")
        assert [server.http.get(name).status_code for name in re.findall(r'"(page\.\w+)"', page.text)] == [200, 200]
        assert server.http.post("/tokenize", json={"prompt": "Hi"}, headers={"x-api-key": b"\xe9"}).status_code == 401
        with pytest.raises(openai.AuthenticationError):
            server.openai("wrong").completions.create(model="m", prompt="Hi")
        with pytest.raises(anthropic.AuthenticationError):
            server.anthropic("wrong").messages.count_tokens(model="m", messages=user("Hi"))
        assert server.openai("sesame").models.list().data[0].id == "m"
        assert server.anthropic("sesame").messages.count_tokens(model="m", messages=user("Hi")).input_tokens > 1
        asking = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
        assert server.http.options("/v1/completions", headers=asking).headers["access-control-allow-origin"] == "*"


def test_sigterm_lets_a_running_request_finish():
    with Server(TARGET, "--device", "cpu", "--api-key", "sesame") as server:
        body = LONG | {"max_tokens": 300, "n": 1, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body, headers={"x-api-key": "sesame"}) as response:
            server.process.send_signal(signal.SIGTERM)
            events = [line for line in response.iter_lines() if line]
        assert (len(events), events[-1]) == (301, "data: [DONE]")
        assert server.process.wait(10) == 0
        assert "sesame" not in server.log


def test_ctrl_c_ends_a_running_request_with_an_error(device):
    with Server(TARGET, *device_flags(device)) as server:
        with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as response:
            lines = response.iter_lines()
            next(lines)
            server.process.send_signal(signal.SIGINT)
            *_, error, done = (line for line in lines if line)
        assert (json.loads(error.removeprefix("data: "))["error"]["code"], done) == (503, "data: [DONE]")
        assert server.process.wait(10) == 0


WITH_A_FAULT = """
import sys, threading
from ampflash import _native, cli
from ampflash.engine import runner

class FailingEngine(_native.Engine):
    def drain(self, timeout_seconds):
        if super().drain(timeout_seconds) and {reported}:
            raise _native.Error("the card fell off the bus")
        return []

    def close(self):
        threading.Event().wait()

_native.Engine = FailingEngine
if not {reported}:
    runner.STALL_SECONDS["cpu"] = 0.5
sys.exit(cli.main())
"""


@pytest.mark.parametrize(("reported", "reason"), [(True, "the card fell off the bus"), (False, "no step has finished")])
def test_a_card_that_fails_or_hangs_ends_its_requests_and_the_process(tmp_path, reported, reason):
    (tmp_path / "with_a_fault.py").write_text(WITH_A_FAULT.format(reported=reported))
    with Server(TARGET, "--device", "cpu", module=["with_a_fault", "serve"], cwd=tmp_path) as server:
        response = server.http.post("/v1/completions", json={"prompt": "Hi"})
        with suppress(httpx.TransportError):
            assert server.http.get("/health").status_code == 503
        assert (response.status_code, server.process.wait(15)) == (503, 1)
        assert reason in response.json()["error"]["message"]
        assert server.log.splitlines()[-1].startswith(f"ampflash: error: The engine failed: {reason}")


def test_the_demo_prints_a_request_that_works():
    with Server("--demo", "--device", "cpu", module=["ampflash.quickstart"], cwd=CHECKOUT) as server:
        _, url, *_, body = shlex.split(server.wait_for_log(r"(?s)curl .*\}'\n")[0])
        answer = server.http.post(url, json=json.loads(body)).json()
        assert answer["choices"][0]["message"]["content"] == counting(3, 40)
        assert server.metric("spec_decode_num_accepted_tokens_total") > 0
