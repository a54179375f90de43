"""/v1/messages and /v1/responses through the official clients."""

import json

import anthropic
import openai
import pytest
from harness import CASES, counting, user

PARALLEL = CASES["tool-calls-parallel"]
FUNCTIONS = [tool["function"] for tool in PARALLEL["tools"]]
CALLS = [("get_weather", {"city": "Austin"}), ("add", {"a": 85, "b": 1})]
WEATHER = CASES["tool-call"]["tools"][0]["function"]
THINKING = CASES["add-thinking"]
THOUGHT = THINKING["targets"]["target-autoround"]
VERDICT = {
    "type": "json_schema",
    "schema": {
        "type": "object",
        "properties": {"right": {"type": "boolean"}},
        "required": ["right"],
        "additionalProperties": False,
    },
}


def anthropic_tools(*functions):
    return [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions]


def responses_tools(*functions):
    return [{"type": "function", **function} for function in functions]


@pytest.fixture(params=["whole", "streamed"])
def message(request, server):
    def create(messages, **fields):
        # Claude Code asks for 32,000 tokens whatever the context holds.
        fields = {"model": "mini", "messages": messages, "max_tokens": 32000, "extra_body": {"temperature": 0}} | fields
        if request.param == "whole":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    with server.anthropic() as client:
        yield create


@pytest.fixture(params=["whole", "streamed"])
def respond(request, server):
    def create(items, **fields):
        fields = {"model": "mini", "input": items, "temperature": 0} | fields
        if request.param == "whole":
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as stream:
            events = list(stream)
        response = events[-1].response
        assert events[-1].type == f"response.{response.status}"
        assert [event.sequence_number for event in events] == list(range(len(events)))
        for stage in ("added", "done"):
            streamed = [event.item.id for event in events if event.type == f"response.output_item.{stage}"]
            assert streamed == [item.id for item in response.output]
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
        return response

    with server.openai() as client:
        yield create


def test_messages_parallel_calls(message):
    answer = message(PARALLEL["messages"], tools=anthropic_tools(*FUNCTIONS))
    assert ([(block.name, block.input) for block in answer.content], answer.stop_reason) == (CALLS, "tool_use")
    assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == len(PARALLEL["prompt_token_ids"])
    assert answer.usage.output_tokens == len(PARALLEL["targets"]["target-autoround"]["token_ids"])


def test_messages_tool_loop(message):
    history, tools = user("What is the weather in Oslo?"), anthropic_tools(WEATHER)
    (call,) = message(history, tools=tools).content
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "18 degrees and sunny"}],
    }
    answer = message([*history, {"role": "assistant", "content": [call]}, *user([result])], tools=tools)
    assert (answer.content[0].text, answer.stop_reason) == ("It is 18 degrees and sunny in Oslo.", "end_turn")


def test_messages_thinking_with_claude_codes_system_blocks(message, server):
    system, question = THINKING["messages"]
    blocks = [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=1; cch=abc"},
        {"type": "text", "text": system["content"], "cache_control": {"type": "ephemeral"}},
    ]
    fields = {"system": blocks, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    thought, text = message([question], **fields).content
    assert (thought.thinking, text.text) == (THOUGHT["reasoning"], THOUGHT["content"])
    with server.anthropic() as client:
        counted = client.messages.count_tokens(model="mini", messages=[question], **fields)
    assert counted.input_tokens == len(THINKING["prompt_token_ids"])


def test_messages_endings(message):
    stopped = message(user("Count from 1 to 9."), stop_sequences=[", 5"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        counting(1, 4),
        "stop_sequence",
        ", 5",
    )
    cut = message(user("Count from 1 to 9."), max_tokens=4)
    assert (cut.content[0].text, cut.stop_reason) == ("1, 2", "max_tokens")
    with pytest.raises(anthropic.BadRequestError, match="reads text only"):
        message(user([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}]))


def test_messages_forced_calls(message):
    fields = {"tools": anthropic_tools(*FUNCTIONS), "max_tokens": 200}
    answer = message(PARALLEL["messages"], tool_choice={"type": "any"}, **fields)
    assert ([(block.name, block.input) for block in answer.content], answer.stop_reason) == (CALLS, "tool_use")
    (call,) = message(PARALLEL["messages"], tool_choice={"type": "tool", "name": "add"}, **fields).content
    assert (call.name, list(call.input)) == ("add", ["a", "b"])


def test_messages_output_format_after_a_thinking_budget(message):
    fields = {"thinking": {"type": "enabled", "budget_tokens": 2}, "output_config": {"format": VERDICT}}
    thought, text = message(THINKING["messages"][1:], system=THINKING["messages"][0]["content"], **fields).content
    assert THOUGHT["reasoning"].startswith(thought.thinking)
    assert len(thought.thinking) < len(THOUGHT["reasoning"])
    assert json.loads(text.text) in ({"right": True}, {"right": False})


def test_responses_forced_call_and_text_format(respond):
    choice = {"type": "function", "name": "add"}
    answer = respond(PARALLEL["messages"], tools=responses_tools(*FUNCTIONS), tool_choice=choice, max_output_tokens=200)
    assert ([item.name for item in answer.output], answer.tool_choice.name) == (["add"], "add")
    answer = respond("Count from 1 to 9.", text={"format": {"name": "verdict", **VERDICT}})
    assert json.loads(answer.output_text) in ({"right": True}, {"right": False})


def test_responses_parallel_calls_beside_a_hosted_tool(respond):
    answer = respond(PARALLEL["messages"], tools=[*responses_tools(*FUNCTIONS), {"type": "web_search"}])
    assert [(item.name, json.loads(item.arguments)) for item in answer.output] == CALLS
    assert (answer.status, answer.usage.input_tokens) == ("completed", len(PARALLEL["prompt_token_ids"]))


def test_responses_tool_loop(respond):
    history, tools = user("What is the weather in Oslo?"), responses_tools(WEATHER)
    (call,) = respond(history, tools=tools).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "18 degrees and sunny"}
    assert respond([*history, call, result], tools=tools).output_text == "It is 18 degrees and sunny in Oslo."


def test_responses_reasoning(respond):
    system, question = THINKING["messages"]
    answer = respond(question["content"], instructions=system["content"], reasoning={"effort": "low"})
    assert (answer.output[0].content[0].text, answer.output_text) == (THOUGHT["reasoning"], THOUGHT["content"])
    assert answer.usage.input_tokens == len(THINKING["prompt_token_ids"])
    openai.types.responses.Response.model_validate(answer.model_dump(warnings=False))


def test_responses_endings(respond):
    cut = respond("Count from 1 to 9.", max_output_tokens=4)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("1, 2", "incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        respond("Hi", previous_response_id="resp_1")
