"""A bad request gets a prompt, clear 4xx in its API's error format, and does not affect other requests."""

import copy
import json

import pytest
from harness import CASES, user
from hypothesis import given, settings
from hypothesis import strategies as st

CHAT = {"messages": user("Count from 1 to 3."), "max_tokens": 2}
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
TOOLS = CASES["tool-call"]["tools"]


def error_of(response, status=400):
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, status), response.text
    assert set(error) == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "messages.0"),
        ({"messages": user(IMAGE)}, "messages"),
        ({"messages": user([{"type": "input_audio", "input_audio": {"data": "AAAA"}}])}, "messages"),
        ({"messages": user([{"type": "video_url", "video_url": {"url": "data:;base64,AAAA"}}])}, "messages"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"min_tokens": 3}, "min_tokens"),
        ({"n": 129}, "n"),
        ({"seed": 2**64}, "seed"),
        ({"stop": [""]}, "stop.0"),
        ({"stop_token_ids": [4096]}, "stop_token_ids"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids"),
        ({"allowed_token_ids": [1], "min_tokens": 1}, "min_tokens"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"presence_penalty": 2.5}, "presence_penalty"),
        ({"frequency_penalty": -2.5}, "frequency_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"4096": 1}}, "logit_bias"),
        ({"logit_bias": {"five": 1}}, "logit_bias.five"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object", "json_schema": {"type": "object"}}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}}, "response_format"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"regex": "["}}, "structured_outputs"),
        ({"guided_regex": "a"}, "guided_regex"),
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"json_schema": {"type": "object"}}, "json_schema"),
        ({"chat_template_kwargs": {"enable_thinking": "maybe"}}, "chat_template_kwargs"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"tools": TOOLS * 513}, "tools"),
        ({"prompt_logprobs": 1}, "prompt_logprobs"),  # refused because the request streams
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.function.name"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice"),
    ],
)
def test_the_field_at_fault_is_named(server, fields, param):
    error = error_of(server.http.post("/v1/chat/completions", json=CHAT | fields | {"stream": True}))
    assert (error["param"], error["type"]) == (param, "BadRequestError")
    assert param in error["message"]


def test_neutral_values_nulls_and_unknown_fields_pass(server):
    neutral = {
        "presence_penalty": 0.0,
        "repetition_penalty": 1.0,
        "logit_bias": {},
        "response_format": {"type": "text"},
    }
    nulls = dict.fromkeys(["stop", "logprobs", "tools", "seed", "stream_options", "frequency_penalty", "model"])
    body = CHAT | neutral | nulls | {"temperature": 0, "user": "me", "cache_salt": "x", "novel": [1]}
    # With a byte-order mark and no content type, as `curl -d @file` sends a file from Windows.
    response = server.http.post("/v1/chat/completions", content=json.dumps(body).encode("utf-8-sig"))
    assert response.json()["choices"][0]["message"]["content"] == "1,"


@pytest.mark.parametrize(("prompt", "named"), [([], "empty"), ([4096], "4096, outside"), (None, "`prompt` is missing")])
def test_bad_prompts(server, prompt, named):
    assert named in error_of(server.http.post("/v1/completions", json={"prompt": prompt}))["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_has_the_wording_that_agents_look_for(server, stream):
    body = {"messages": user("word " * 5000), "max_tokens": 5, "stream": stream}
    error = error_of(server.http.post("/v1/chat/completions", json=body))
    assert "maximum context length is 4096 tokens" in error["message"]
    response = server.http.post("/v1/messages", json=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert response.json()["error"]["message"].startswith("prompt is too long: ")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "EOF"),
        (b'{"messages": [', "line 1"),
        (b"[]", "must be a JSON object"),
        (b'{"temperature": NaN}', "line 1"),
        (b'{"prompt": "\xe9"}', "UTF-8"),
        (b"[" * 100_000, "more than 200 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_bodies(server, content, named):
    assert named in error_of(server.http.post("/v1/completions", content=content))["message"]


@pytest.mark.parametrize("announced", [False, True])
def test_the_body_limit(server, announced):
    pieces = [b" " * 2**20] * 33
    response = server.http.post("/v1/completions", content=b"".join(pieces) if announced else iter(pieces))
    assert "32 MiB" in error_of(response, 413)["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", lambda junk: {"prompt": [junk]}),
        ("/v1/completions", lambda junk: {"prompt": "Hi", "stop": junk, "stop_token_ids": junk}),
        ("/v1/chat/completions", lambda junk: {"messages": [{"role": "assistant", "tool_calls": junk}], "tools": junk}),
        ("/v1/messages", lambda junk: {"messages": user(junk), "system": junk}),
        ("/v1/responses", lambda junk: {"input": junk}),
        ("/detokenize", lambda junk: {"tokens": junk}),
    ],
)
def test_a_million_bad_items_are_refused_at_the_first(server, path, body):
    before = server.cpu_seconds()
    assert server.http.post(path, json=body([None] * 1_000_000)).status_code == 400
    assert server.cpu_seconds() - before < 1  # an error for each item would take several seconds


def test_other_routes(server):
    error_of(server.http.get("/props"), 404)  # a 200 here would make scripts mistake the server for llama.cpp
    error_of(server.http.get("/v1/completions"), 405)


CALL = {"name": "get_weather", "arguments": "{}"}
VALID_BODIES = {
    "/v1/chat/completions": CHAT
    | {"messages": CASES["tool-response"]["messages"], "tools": TOOLS, "stop": ["x"], "logprobs": True, "top_k": 3}
    | {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}, "logit_bias": {"5": 1}},
    "/v1/completions": {
        "prompt": [[5, 6]],
        "max_tokens": 2,
        "echo": True,
        "logprobs": 1,
        "prompt_logprobs": 0,
        "model": "mini",
        "truncate_prompt_tokens": 1,
        "structured_outputs": {"json": {"type": "array", "items": {"enum": ["a"]}}, "whitespace_pattern": " "},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Hi"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [{"text": "1"}]}]},
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "max_tokens": 2,
    },
    "/v1/responses": {
        "input": [{"type": "function_call", "call_id": "a", **CALL}, {"type": "function_call_output", "output": "1"}],
        "tools": [{"type": "function", "name": "f", "parameters": {}}],
        "tool_choice": "auto",
        "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
        "max_output_tokens": 2,
    },
    "/tokenize": {"prompt": "Hi", "return_token_strs": True},
    "/detokenize": {"tokens": [5]},
}


@pytest.mark.parametrize("path", VALID_BODIES)
def test_the_bodies_that_get_wrong_values_are_valid_without_them(server, path):
    response = server.http.post(path, json=VALID_BODIES[path])
    assert response.status_code == 200, response.text


def places_in(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if key not in ("max_tokens", "max_output_tokens"):  # left alone, as these fields keep the replies short
            yield value, key
        if isinstance(inner, dict | list):
            yield from places_in(inner)


@pytest.mark.parametrize("path", VALID_BODIES)
@settings(max_examples=50)
@given(data=st.data())
def test_no_wrong_value_anywhere_gives_a_server_error(server, path, data):
    body = copy.deepcopy(VALID_BODIES[path])
    container, key = data.draw(st.sampled_from(list(places_in(body))))
    container[key] = data.draw(st.sampled_from([None, True, -1, 10**30, 1.5, "", "x", [], [[]], [None], {}, {"a": []}]))
    response = server.http.post(path, json=body)
    assert response.status_code in (200, 400, 404), response.text


def test_half_an_emoji_is_read_as_a_replacement_character(server):
    def tokens(text):
        return server.http.post("/tokenize", content=json.dumps({"prompt": text})).json()["tokens"]

    assert tokens("\ud83d 😀 \ude00 \\ud83d \\\ud83d") == tokens("\ufffd 😀 \ufffd \\ud83d \\\ufffd")
    assert tokens("\\ud83d") != tokens("\ufffd")
