"""Tests the chat, Responses and Anthropic APIs over a fake engine that replays given tokens, several at a time."""

import json
from types import SimpleNamespace

import pytest
from ampflash.api import sending
from ampflash.api.app import build_app
from ampflash.api.options import ServerOptions
from harness import TARGET, metric_in, user
from hypothesis import example, given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from scripted_engine import scripted_generator
from starlette.testclient import TestClient

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
BODIES = {
    CHAT: {"messages": user("Hi"), "tools": [{"function": {"name": "f"}}], "stream_options": {"include_usage": True}},
    MESSAGES: {"messages": user("Hi"), "tools": [{"name": "f", "input_schema": {}}]},
    RESPONSES: {"input": "Hi", "tools": [{"type": "function", "name": "f"}]},
}
THOUGHT, TEXT = "First 世,\n\nthen 😀.", "Looking: é𝄞 END."
CALLS = [["f", '{"a": "x, {y}\\"", "b": [1, {"c": null}]}'], ["g", '{"d": "𝄞"}']]
REPLY = (
    f"<|channel>thought\n{THOUGHT}\n<channel|>{TEXT}"
    '<|tool_call>call:f{a:<|"|>x, {y}"<|"|>,b:[1,{c:null}]}<tool_call|>'
    '<|tool_call>call:g{d:<|"|>𝄞<|"|>}<tool_call|><|tool_response>'
)


@pytest.fixture(scope="module")
def front():
    penalties = {"repetition_penalty": 1.25, "presence_penalty": 1.5}
    options = {"override_generation_config": penalties, "kv_cache_memory_bytes": 2**26}
    with (
        scripted_generator(model=str(TARGET), device="cpu", **options) as (generator, engine),
        TestClient(build_app(generator, ServerOptions(served_model_name=["m"]))) as http,
    ):
        encode = generator.prompts.tokenizer.encode
        yield SimpleNamespace(http=http, engine=engine, tokens=encode(REPLY), encode=encode)


def post(front, path, **fields):
    response = front.http.post(path, json=BODIES[path] | fields)
    if not fields.get("stream"):
        return response.json()
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def metric(front, name, **labels):
    return metric_in(front.http.get("/metrics").text, name, **labels)


def joined_chat(chunks):
    reasoning, text, calls = "", "", []
    for delta in (choice["delta"] for chunk in chunks for choice in chunk["choices"]):
        reasoning, text = reasoning + delta.get("reasoning", ""), text + delta.get("content", "")
        for piece in delta.get("tool_calls", []):
            if "id" in piece:
                calls.append([piece["function"]["name"], ""])
            calls[piece["index"]][1] += piece["function"]["arguments"]
    return reasoning, text, calls, chunks[-2]["choices"][0]["finish_reason"], chunks[-1]["usage"]


def whole_chat(answer):
    message, ending = answer["choices"][0]["message"], answer["choices"][0]["finish_reason"]
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message["tool_calls"]]
    return message["reasoning"] or "", message["content"] or "", calls, ending, answer["usage"]


def joined_blocks(events):
    """For each streamed block: the tool's name if it is a call, and its deltas joined."""
    blocks = []
    for event in events:
        if event["type"] in ("content_block_start", "response.output_item.added"):
            blocks.append([(event.get("content_block") or event["item"]).get("name"), ""])
        elif event["type"] == "content_block_delta":
            blocks[event["index"]][1] += list(event["delta"].values())[1]
        elif event["type"].endswith(".delta"):
            blocks[event["output_index"]][1] += event["delta"]
    return blocks


block_sizes = st.lists(st.integers(1, 32), min_size=1, max_size=8)


@settings(max_examples=60)
@given(block_sizes, st.integers(1, 130), st.lists(st.sampled_from(["END", "é𝄞", "then", ",b", "never"]), max_size=2))
@example([32], 200, [])
def test_however_a_reply_is_cut_into_blocks_and_ended_the_chat_stream_joins_to_it(front, sizes, limit, stop):
    front.engine.play(front.tokens)
    whole = whole_chat(post(front, CHAT, max_tokens=limit, stop=stop))
    front.engine.play(front.tokens, sizes)
    assert joined_chat(post(front, CHAT, max_tokens=limit, stop=stop, stream=True)) == whole
    assert whole_chat(post(front, CHAT, max_tokens=limit, stop=stop)) == whole


@pytest.mark.parametrize("size", range(1, 17))
def test_blocks_of_every_size_give_the_same_reply_in_every_api(front, size):
    front.engine.play(front.tokens, [size])
    assert joined_chat(post(front, CHAT, stream=True))[:4] == (THOUGHT, TEXT, CALLS, "tool_calls")
    for path in (MESSAGES, RESPONSES):
        assert joined_blocks(post(front, path, stream=True)) == [[None, THOUGHT], [None, TEXT], *CALLS]
    thought, text, *calls = post(front, MESSAGES)["content"]
    assert (thought["thinking"], text["text"]) == (THOUGHT, TEXT)
    assert [call["input"] for call in calls] == [json.loads(arguments) for _, arguments in CALLS]


@settings(max_examples=60)
@given(block_sizes, st.integers(1, 130))
def test_however_a_reply_is_cut_the_responses_stream_joins_to_it(front, sizes, limit):
    front.engine.play(front.tokens)
    items = post(front, RESPONSES, max_output_tokens=limit)["output"]
    front.engine.play(front.tokens, sizes)
    whole = [[item.get("name"), item.get("arguments") or item["content"][0]["text"]] for item in items]
    assert joined_blocks(post(front, RESPONSES, max_output_tokens=limit, stream=True)) == whole
    assert joined_blocks(post(front, MESSAGES, max_tokens=limit, stream=True)) == whole


def test_cached_tokens_are_reported_once_in_each_api_and_in_the_metrics(front):
    front.engine.play(front.tokens, [5], cached=7)
    hits, queries = metric(front, "prefix_cache_hits_total"), metric(front, "prefix_cache_queries_total")
    answer = post(front, CHAT, n=2)
    prompt = len(front.engine.request.prompt)
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["prompt_tokens_details"]) == (
        prompt,
        {"cached_tokens": 7},
    )
    assert (answer["timings"]["prompt_n"], answer["timings"]["cache_n"]) == (prompt - 7, 7)
    assert metric(front, "prefix_cache_hits_total") - hits == 2 * 7
    assert metric(front, "prefix_cache_queries_total") - queries == 2 * prompt
    assert post(front, RESPONSES)["usage"]["input_tokens_details"]["cached_tokens"] == 7
    usage = post(front, MESSAGES, stream=True)[0]["message"]["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (len(front.engine.request.prompt) - 7, 7)


def test_drafted_tokens_are_marked_and_counted_to_any_depth(front):
    front.engine.play(front.tokens[:36], [1, 32, 3], delay=0.05)
    deepest = metric(front, "spec_decode_num_accepted_tokens_per_pos_total", position="30")
    _, *chunks, last = post(front, CHAT, stream=True, return_drafted=True)
    marks = [False, *[True] * 31, False, True, True, False]
    assert [chunk["choices"][0]["drafted"] for chunk in chunks] == [[mark] for mark in marks]
    timings = last["timings"]
    assert (timings["draft_n"], timings["draft_n_accepted"], timings["predicted_n"]) == (33, 33, 36)
    assert timings["prompt_per_second"] == pytest.approx(1000 * timings["prompt_n"] / timings["prompt_ms"])
    assert timings["prompt_ms"] >= 50
    assert metric(front, "spec_decode_num_accepted_tokens_per_pos_total", position="30") == deepest + 1


@pytest.mark.parametrize("path", BODIES)
def test_fields_and_the_configs_penalty_reach_the_engine(front, path):
    front.engine.play(front.tokens)
    fields = {"cache_salt": "team", "presence_penalty": 0.5, "frequency_penalty": -1, "logit_bias": {"7": 1000}}
    post(front, path, truncate_prompt_tokens=9, **fields, **{"speculative.n_max": 3})
    request = front.engine.request
    assert (request.cache_salt, request.logit_bias, len(request.prompt)) == ("team", ((7, 100),), 9)
    assert (request.presence_penalty, request.frequency_penalty, request.repetition_penalty) == (0.5, -1, 1.25)
    assert request.max_drafts == 3
    assert request.resume_points
    for sent, used in ((None, 1.5), (0, 0)):
        post(front, path, presence_penalty=sent)
        assert front.engine.request.presence_penalty == used


def test_a_thinking_budget_that_cannot_bind_costs_no_masks(front):
    front.engine.play(front.tokens)
    for budget, masked in ((1999, False), (1024, True)):
        post(front, MESSAGES, max_tokens=2000, thinking={"type": "enabled", "budget_tokens": budget})
        assert (front.engine.request.grammar.reasoning is not None) == masked


@pytest.mark.parametrize(
    ("path", "sign_of_life"),
    [(CHAT, ": keep-alive\n\n"), (MESSAGES, "event: ping"), (RESPONSES, "event: response.in_progress")],
)
def test_a_stream_shows_signs_of_life_during_a_long_prefill(front, monkeypatch, path, sign_of_life):
    monkeypatch.setattr(sending, "KEEP_ALIVE_SECONDS", 0.02)
    front.engine.play(front.tokens, delay=0.5)
    before_the_reply = front.http.post(path, json=BODIES[path] | {"stream": True}).text.partition("First")[0]
    assert before_the_reply.count(sign_of_life) >= 3
    assert before_the_reply.count("event: response.created") == (path == RESPONSES)


def test_a_grammar_that_fails_midway_fails_its_request(front):
    front.engine.play(front.tokens[:5], error="too many states")
    assert post(front, CHAT)["error"]["code"] == 400
    assert "too many states" in post(front, CHAT, stream=True)[-1]["error"]["message"]
    assert "too many states" in post(front, MESSAGES, stream=True)[-1]["error"]["message"]
    assert post(front, RESPONSES, stream=True)[-1]["type"] == "response.failed"


AGENT_TOOLS = [
    {"type": "namespace", "name": "mcp__notes", "description": "", "tools": [{"type": "function", "name": "find"}]},
    {"type": "function", "name": "mcp__notes__find"},
    {"type": "custom", "name": "apply_patch"},
    {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
]


def play_calls(front, *calls):
    text = "".join(f"<|tool_call>call:{call}<tool_call|>" for call in calls) + "<|tool_response>"
    front.engine.play(front.encode(text.replace("§", '<|"|>')), [3])


def test_a_call_comes_back_in_the_shape_that_was_declared(front):
    play_calls(
        front, "mcp__notes__find{a:1}", "mcp__notes__find_{}", 'apply_patch{input:§+"x"\n§}', "tool_search{q:§a§}"
    )
    wanted = [
        {"type": "function_call", "namespace": "mcp__notes", "name": "find", "arguments": '{"a": 1}'},
        {"type": "function_call", "name": "mcp__notes__find", "arguments": "{}"},
        {"type": "custom_tool_call", "name": "apply_patch", "input": '+"x"\n'},
        {"type": "tool_search_call", "execution": "client", "arguments": {"q": "a"}},
    ]
    events = post(front, RESPONSES, tools=AGENT_TOOLS, stream=True)
    whole = post(front, RESPONSES, tools=AGENT_TOOLS)
    for items in (whole["output"], [each["item"] for each in events if each["type"] == "response.output_item.done"]):
        assert [{key: item[key] for key in item.keys() - {"id", "call_id", "status"}} for item in items] == wanted
    assert joined_blocks(events)[2] == ["apply_patch", '+"x"\n']
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)

    asked = front.engine.request.prompt
    post(front, RESPONSES, tools=AGENT_TOOLS, input=[*user("Hi"), *whole["output"]])
    history = front.engine.request.prompt
    reply = tuple(front.engine.script.tokens)
    assert history[len(asked) - len(front.encode("<|channel>thought\n<channel|>")) :][: len(reply)] == reply


def test_a_call_that_proves_unreadable_is_text_and_in_a_stream_never_whole(front):
    play_calls(front, "f{a:§x.split(§,§)§}")
    text = 'call:f{a:"x.split(",")"}'
    assert whole_chat(post(front, CHAT))[1:4] == (text, [], "stop")
    assert post(front, MESSAGES)["content"] == [{"type": "text", "text": text}]
    assert [item["type"] for item in post(front, RESPONSES)["output"]] == ["message"]
    assert joined_chat(post(front, CHAT, stream=True))[1:4] == (text, [["f", '{"a": "x.split("']], "stop")
    assert joined_blocks(post(front, MESSAGES, stream=True)) == [[None, text]]
    eager = [{"name": "f", "input_schema": {}, "eager_input_streaming": True}]
    assert joined_blocks(post(front, MESSAGES, stream=True, tools=eager)) == [["f", '{"a": "x.split("'], [None, text]]
    assert post(front, RESPONSES, stream=True)[-1]["response"]["output"][0]["status"] == "incomplete"


def test_a_number_past_a_doubles_range_fails_no_response(front):
    play_calls(front, "f{n:1e999}")
    assert post(front, MESSAGES)["content"][0]["input"] == {"n": "Infinity"}
    body = '{"input": "Hi", "tools": [{"type": "function", "name": "f", "parameters": {"maximum": 1e999}}]}'
    assert front.http.post(RESPONSES, content=body).json()["output"][0]["arguments"] == '{"n": 1e999}'


def test_a_streamed_overflow_on_responses_is_the_event_that_codex_knows(front):
    *_, failed = post(front, RESPONSES, input="word " * 5000, stream=True)
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    assert post(front, RESPONSES, input="word " * 5000)["error"]["code"] == 400


def test_tokens_are_counted_past_the_context(front):
    count = len(front.encode(text := "word " * 40_000))
    assert front.http.post("/tokenize", json={"prompt": text}).json()["count"] == 1 + count
    assert count < front.http.post(f"{MESSAGES}/count_tokens", json={"messages": user(text)}).json()["input_tokens"]
