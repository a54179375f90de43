"""The server under third-party load and fuzzing tools, very large requests, and very many requests."""

import json
import random
import shutil
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from ampflash.api import anthropic_request, chat_completions, completions, responses_request, tokenization
from ampflash.chat.conversation import Conversation
from ampflash.generation.params import Sampling
from harness import CASES, LOGPROB_TOLERANCE, TARGET, Server, copy_of, eventually, user
from pydantic.json_schema import models_json_schema

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]

TOOLS = CASES["tool-calls-parallel"]["tools"]


def run_tool(name, *arguments, cwd):
    program = shutil.which(name, path=Path(sys.executable).parent) or name
    result = subprocess.run([program, *arguments], capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_runs_unchanged(server, tmp_path, route):
    run_tool(
        *("guidellm", "run", "--backend", f"kind=openai_http,target={server.url},request_format={route}"),
        *("--tokenizer", f"kind=huggingface_auto,model={TARGET}", "--profile", "kind=concurrent,streams=3"),
        *("--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=16"),
        *("--constraint", "kind=max_requests,count=9", "--output", "kind=json,path=report.json"),
        cwd=tmp_path,
    )
    requests = json.loads((tmp_path / "report.json").read_bytes())["benchmarks"][0]["requests"]
    assert ([request["output_tokens"] for request in requests["successful"]], requests["errored"]) == ([16] * 9, [])


def operation(parameters=None, body=None, place="query"):
    """An OpenAPI operation. `parameters` has a schema for each name."""
    listed = [
        {"name": name, "in": place, "required": place == "path", "schema": schema}
        for name, schema in (parameters or {}).items()
    ]
    content = {"requestBody": {"required": True, "content": {"application/json": {"schema": body}}}} if body else {}
    return {"parameters": listed, "responses": {"default": {"description": "Any"}}} | content


def document(paths, schemas=None):
    info = {"title": "ampflash", "version": "1"}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas or {}}}


def control_routes():
    sleep = {"level": {"type": "integer", "minimum": 0, "maximum": 2}, "mode": {"enum": ["abort", "wait", "keep"]}}
    tags = {"type": "array", "items": {"enum": ["weights", "kv_cache", "scheduling"]}}
    return document(
        {path: {"get": operation()} for path in ("/health", "/ping", "/version", "/metrics", "/is_sleeping")}
        | {
            "/v1/models/{name}": {"get": operation({"name": {"type": "string"}}, place="path")},
            "/reset_prefix_cache": {"post": operation({"reset_running_requests": {"type": "boolean"}})},
            "/sleep": {"post": operation(sleep, {"type": "object", "properties": sleep})},
            "/wake_up": {"post": operation({"tags": tags})},
        }
    )


def prompt_routes():
    """Describes the routes that take a prompt or tokens, from the types that read each route's body."""
    routes = {
        "/v1/chat/completions": [Sampling, Conversation, chat_completions._ChatFields],
        "/v1/completions": [Sampling, completions._CompletionFields],
        "/v1/messages": [anthropic_request.MessagesRequest],
        "/v1/messages/count_tokens": [anthropic_request.MessagesRequest],
        "/v1/responses": [responses_request.ResponsesRequest],
        "/v1/responses/input_tokens": [responses_request.ResponsesRequest],
        "/tokenize": [tokenization._Options, tokenization._Prompt],
        "/detokenize": [tokenization._Tokens],
    }
    models = [(model, "validation") for each in routes.values() for model in each]
    references, schemas = models_json_schema(models, ref_template="#/components/schemas/{model}")
    # Content blocks and input items are untyped JSON to the server, so the fuzzer is told their kinds and fields here.
    kinds = [
        "text",
        "thinking",
        "tool_use",
        "tool_result",
        "document",
        "image",
        "message",
        "reasoning",
        "function_call",
    ]
    names = ("role", "content", "text", "id", "name", "input", "source", "call_id", "arguments", "output")
    item = {"properties": {"type": {"enum": [*kinds, "function_call_output"]}} | {name: {} for name in names}}
    schemas["$defs"]["_Message"]["properties"]["content"]["items"] |= item
    schemas["$defs"]["ResponsesRequest"]["properties"]["input"]["items"] |= item
    # The real limit of 1,024 prompts would take a CPU minutes.
    schemas["$defs"]["_CompletionFields"]["properties"]["prompt"]["maxItems"] = 16
    paths = {}
    for path, each in routes.items():
        parts = [schemas["$defs"][references[model, "validation"]["$ref"].rpartition("/")[2]] for model in each]
        schema = {
            "type": "object",
            "properties": {name: field for part in parts for name, field in part["properties"].items()},
            "required": [name for part in parts for name in part.get("required", [])],
        }
        paths[path] = {"post": operation(body=schema)}
    return document(paths, schemas["$defs"])


def test_schemathesis_finds_no_server_error_and_no_hang(each_kind, tmp_path, request):
    seed = str(zlib.crc32(request.node.name.encode()))  # each kind of model gets other examples
    flags = ["--override-generation-config", '{"max_new_tokens": 4}', "--enable-sleep-mode", "--disk-cache", tmp_path]
    with Server(*each_kind, *flags) as server:
        # The control routes run apart, because a server that they put to sleep rightly answers prompts with a 503.
        for routes in (control_routes(), prompt_routes()):
            (tmp_path / "openapi.json").write_text(json.dumps(routes))
            run_tool(
                *("schemathesis", "run", "openapi.json", "--url", server.url, "--checks", "not_a_server_error"),
                *("--phases", "coverage,fuzzing", "--max-examples", "35", "--request-timeout", "60", "--seed", seed),
                *("--suppress-health-check", "all"),
                cwd=tmp_path,
            )
            assert server.http.post("/wake_up").json()["status"] == "awake"
        assert "Asleep at level" in server.log
        assert server.metric("request_success_total") > 100


def conversation(size):
    call = {"id": "a", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}
    turn = [*user("Add 1 and 2."), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "3"}]
    return {"messages": turn * 130 * size}


def many_tools(size):
    schema = {"properties": {f"field_{n}": {"type": "string", "description": "What it is for."} for n in range(20)}}
    tools = [{"function": {"name": f"tool_{n}", "parameters": schema}} for n in range(50 * size)]
    return {"messages": user("Hi"), "tools": tools, "tool_choice": "required"}


def long_text(size):
    return {"messages": user("The quick brown fox jumps over the lazy dog.\n" * 4000 * size)}


def wide_schema(size):
    fields = {f"field_{n}": {"type": "string"} for n in range(400 * size)}
    return {"messages": user("Hi"), "structured_outputs": {"json": {"properties": fields, "required": list(fields)}}}


@pytest.mark.parametrize("body_of", [conversation, many_tools, long_text, wide_schema])
def test_ten_times_the_request_costs_about_ten_times_as_much(tmp_path, body_of):
    """Times only the front end: prompts are truncated after tokenizing, since attention's cost is quadratic anyway."""
    model = copy_of(TARGET, tmp_path, text_config__max_position_embeddings=2**18)
    costs = []
    with Server(model, "--device", "cpu", "--max-model-len", 2**18, "--kv-cache-memory-bytes", "2GiB") as server:

        def seconds_for(body):
            before = server.cpu_seconds()
            response = server.http.post(
                "/v1/chat/completions", json=body | {"max_tokens": 1, "truncate_prompt_tokens": 8}
            )
            assert response.status_code == 200, response.text
            return server.cpu_seconds() - before

        seconds_for({"messages": user("Hi"), "structured_outputs": {"regex": "a"}})
        idle = server.mebibytes("VmRSS")
        for size in (1, 10):
            costs.append((seconds_for(body_of(size)), server.mebibytes("VmHWM") - idle))
    print(body_of.__name__, costs)
    (usual_seconds, usual_memory), (seconds, memory) = costs
    assert seconds < 20 * max(usual_seconds, 0.03)  # tokenizers before 1.0 is O(n log n) in a text's length
    assert memory < 15 * max(usual_memory, 4)


@contextmanager
def once_awake(server, path, body):
    """Streams the response to a request, which is sent again for as long as it is refused or aborted for sleep."""
    while True:
        with server.http.stream("POST", path, json=body) as response:
            if response.status_code != 503:
                yield response
                return
            assert "sleep" in response.read().decode()
        time.sleep(0.05)


def nap(server, number):
    level, mode = number % 3, ("abort", "wait", "keep")[number // 3 % 3]
    assert server.http.post("/sleep", params={"level": level, "mode": mode}).json()["level"] >= level
    assert server.http.post("/wake_up").json()["status"] == "awake"


def top_logprobs_after(server, text):
    """Sends one of a few prompts that are long enough for the disk cache."""
    body = {"prompt": random.Random(text).choices(range(110, 280), k=300), "max_tokens": 1, "logprobs": 3}
    with once_awake(server, "/v1/completions", body | {"temperature": 0}) as response:
        (top,) = json.loads(response.read())["choices"][0]["logprobs"]["top_logprobs"]
    return sorted(top.values())


def mixed_request(server, number):
    choose = random.Random(number)
    question = f"Count from {choose.randrange(900)} to 999."
    chat = {"messages": user(question), "max_tokens": choose.randint(1, 8)}
    path, body = choose.choice(
        [
            ("/v1/chat/completions", chat | {"n": 2, "logprobs": True, "presence_penalty": 1}),
            ("/v1/chat/completions", chat | {"structured_outputs": {"regex": f"[0-9, ]+{number}"}}),
            ("/v1/chat/completions", chat | {"tools": TOOLS, "tool_choice": "required"}),
            ("/v1/chat/completions", chat | {"structured_outputs": {"regex": f"({number}"}}),
            ("/v1/completions", {"prompt": question, "max_tokens": 4, "cache_salt": str(number)}),
            ("/v1/messages", chat | {"thinking": {"type": "enabled", "budget_tokens": 2}}),
            ("/v1/responses", {"input": question, "max_output_tokens": 4}),
        ]
    )
    leaves = choose.random() < 0.3
    body |= (
        {"stream": True, "max_tokens": 500, "max_output_tokens": 500} if leaves else {"stream": choose.random() < 0.5}
    )
    with once_awake(server, path, body) as response:
        assert response.status_code == (400 if f"({number}" in json.dumps(body) else 200)
        if not leaves:
            response.read()
        elif choose.random() < 0.5:
            next(response.iter_lines())


def mebibytes_at_rest(server):
    """Measures asleep and with no prefixes, since otherwise it varies with the pages touched since the last waking."""
    assert server.http.post("/reset_prefix_cache").json()["success"]
    server.http.post("/sleep", params={"level": 2}).raise_for_status()
    size = server.mebibytes("VmRSS")
    server.http.post("/wake_up").raise_for_status()
    return size


def test_memory_is_flat_over_2000_mixed_requests_with_disconnects_and_sleep(each_kind, tmp_path):
    # The caches in memory are small enough to fill early in the run.
    flags = [*each_kind, "--kv-cache-memory-bytes", "32MiB", "--swap-space", 1 / 256, "--enable-sleep-mode"]
    flags += ["--disk-cache", tmp_path, "--disk-cache-size", "256MiB"]
    with Server(*flags) as earlier:
        cold = [top_logprobs_after(earlier, text) for text in range(8)]
    # By default glibc may keep a freed buffer, such as the 8 MiB through which sleep copies, which looks like a leak.
    with Server(*flags, env={"MALLOC_MMAP_THRESHOLD_": str(2**19)}) as server:

        def client(number):
            if number % 100 == 50:
                nap(server, number // 100)
            elif number % 40 == 0:
                text = random.Random(number).randrange(len(cold))
                assert top_logprobs_after(server, text) == pytest.approx(cold[text], abs=LOGPROB_TOLERANCE)
            mixed_request(server, number)

        sizes = []
        for first in range(0, 2000, 500):
            with ThreadPoolExecutor(8) as clients:
                list(clients.map(client, range(first, first + 500)))
            eventually(lambda: server.metric("num_requests_running") == server.metric("num_requests_waiting") == 0)
            assert server.metric("kv_cache_usage_perc") == 0
            assert 0 < server.metric("disk_cache_bytes") <= 256 * 2**20
            sizes.append(mebibytes_at_rest(server))
        from_disk = server.metric("external_prefix_cache_hits_total")
        print(f"{sizes} MiB; {from_disk} tokens from disk")
        assert from_disk > 0
        assert sizes[-1] - sizes[1] < 8
