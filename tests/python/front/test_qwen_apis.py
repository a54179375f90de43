"""Qwen3.5's format through OpenAI's and Anthropic's own clients, on all three APIs."""

import json
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import openai
import pytest
import uvicorn
from ampflash import LLM, SamplingParams
from ampflash.api.app import build_app
from ampflash.api.options import ServerOptions
from harness import eventually, user
from scripted_engine import scripted_generator
from tokenizers import Tokenizer
from vocabularies import QWEN_XML_TEMPLATE, with_qwen_like_tokenizer

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}, "lines": {"type": "array"}}}
THOUGHT, TEXT = "Perhaps <tool_call> will do.", "Saving 世."
ARGUMENTS = [{"text": "\n1 </parameter> é\n", "lines": [1, None]}, {"text": "2"}]
CALLS = (
    "<tool_call>\n<function=save>\n<parameter=text>\n\n1 </parameter> é\n\n</parameter>\n<parameter=lines>\n[1, null]\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=save>\n<parameter=text>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)
REPLY = f"{THOUGHT}\n</think>\n\n{TEXT}{CALLS}<|im_end|>"
REMINDER = {"role": "system", "content": "Go on."}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = with_qwen_like_tokenizer(tmp_path_factory.mktemp("qwen"), QWEN_XML_TEMPLATE)
    end = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("<|im_end|>")
    parsers = {"reasoning_parser": "qwen3", "tool_call_parser": "qwen3_coder"}
    settings = {"override_generation_config": {"eos_token_id": end}, "kv_cache_memory_bytes": 2**26}
    return {"model": str(folder), "device": "cpu", **parsers, **settings}


@contextmanager
def serving(generator):
    app = build_app(generator, ServerOptions(served_model_name=["m"]))
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, lifespan="off"))
    (thread := threading.Thread(target=server.run)).start()
    try:
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def front(options):
    with (
        scripted_generator(**options) as (generator, engine),
        serving(generator) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as openais,
        anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as anthropics,
    ):
        tokenizer = generator.prompts.tokenizer
        yield SimpleNamespace(
            openai=openais,
            anthropic=anthropics,
            play=lambda text: engine.play(tokenizer.encode(text), [1, 7, 3]),
            prompt=lambda: tokenizer.decode(engine.request.prompt),
        )


def chat(front, history, streamed):
    """Each of these three returns the reply's reasoning, text and arguments, and the items that answer its calls."""
    tools = [{"type": "function", "function": {"name": "save", "parameters": SCHEMA}}]
    fields = {"model": "m", "messages": history, "tools": tools, "reasoning_effort": "high"}
    if streamed:
        with front.openai.chat.completions.stream(**fields) as stream:
            (choice,) = stream.get_final_completion().choices
    else:
        (choice,) = front.openai.chat.completions.create(**fields).choices
    assert choice.finish_reason == "tool_calls"
    message = choice.message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Saved."} for call in message.tool_calls]
    arguments = [json.loads(call.function.arguments) for call in message.tool_calls]
    return (message.reasoning, message.content or "", arguments), [message.to_dict(), *results]


def responses(front, history, streamed):
    tools = [{"type": "function", "name": "save", "parameters": SCHEMA}]
    fields = {"model": "m", "input": history, "tools": tools, "reasoning": {"effort": "high"}}
    if streamed:
        with front.openai.responses.stream(**fields) as stream:
            response = stream.get_final_response()
    else:
        response = front.openai.responses.create(**fields)
    calls = [item for item in response.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Saved."} for call in calls]
    reply = response.output[0].content[0].text, response.output_text, [json.loads(call.arguments) for call in calls]
    return reply, [*(item.to_dict(warnings=False) for item in response.output), *results]


def messages(front, history, streamed):
    tools = [{"name": "save", "input_schema": SCHEMA}]
    fields = {"model": "m", "messages": history, "tools": tools, "max_tokens": 999, "output_config": {"effort": "high"}}
    if streamed:
        with front.anthropic.messages.stream(**fields) as stream:
            message = stream.get_final_message()
    else:
        message = front.anthropic.messages.create(**fields)
    assert message.stop_reason == "tool_use"
    calls = [block for block in message.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Saved."} for call in calls]
    text = "".join(block.text for block in message.content if block.type == "text")
    sent_back = [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    return (message.content[0].thinking, text, [call.input for call in calls]), sent_back


@pytest.mark.parametrize("api", [chat, responses, messages])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_reads_its_calls_and_extends_its_prompt(front, api, streamed):
    front.play(REPLY)
    reply, items = api(front, user("Go."), streamed)
    assert reply == (THOUGHT, TEXT, ARGUMENTS)
    first_prompt = front.prompt()
    front.play(f"{THOUGHT}\n{CALLS}<|im_end|>")
    assert api(front, [*user("Go."), *items, REMINDER], streamed)[0] == (THOUGHT, "", ARGUMENTS)
    assert front.prompt().startswith(first_prompt + REPLY)
    assert front.prompt().endswith("<|im_start|>system\nGo on.<|im_end|>\n<|im_start|>assistant\n<think>\n")


@pytest.mark.parametrize("api", [chat, responses, messages])
@pytest.mark.parametrize("streamed", [False, True])
def test_text_after_a_call_leaves_the_call_whole(front, api, streamed):
    front.play(f"{THOUGHT}\n</think>\n\n{CALLS}{TEXT}<|im_end|>")
    assert api(front, user("Go."), streamed)[0] == (THOUGHT, TEXT, ARGUMENTS)


def test_anthropics_effort_reaches_the_template(front):
    front.play(REPLY)
    front.anthropic.messages.create(model="m", messages=user("Go."), max_tokens=9, output_config={"effort": "low"})
    assert front.prompt().startswith("<|im_start|>system\nlow\n")


def test_the_engine_ends_the_reasoning_at_its_budget_and_holds_a_forced_call_to_its_schema(options):
    schema = {"properties": {"to": {"enum": ["Paris", "Rome"]}, "fast": {"const": True}}, "required": ["to", "fast"]}
    tools = [{"function": {"name": "go", "parameters": schema}}]
    with LLM(**options, speculative_config={"method": "ngram", "prompt_lookup_max": 1}) as model:
        params = SamplingParams(thinking_token_budget=5, seed=1, max_tokens=200)
        (reply,) = model.chat(user("Go."), params, tools=tools, tool_choice={"name": "go"})[0].outputs
    assert json.loads(reply.tool_calls[0].arguments) in [{"to": city, "fast": True} for city in ("Paris", "Rome")]
    assert reply.finish_reason == "tool_calls"
