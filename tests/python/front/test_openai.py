"""Tests chat and completions through OpenAI's own client, on the tiny test model with a drafter."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harness import CASES, LOGPROB_TOLERANCE, TARGET, counting, events_of, user

COUNT = CASES["count-short"]
COUNTED = COUNT["targets"]["target-autoround"]
# A temperature high enough to vary the replies of the test model, which is nearly deterministic.
HOT = {"temperature": 5.0, "max_tokens": 12, "extra_body": {"ignore_eos": True}}


def chat(client, messages=COUNT["messages"], **fields):
    return client.chat.completions.create(model="mini", messages=messages, **{"temperature": 0, **fields})


def complete(client, prompt=COUNT["prompt_token_ids"], **fields):
    return client.completions.create(model="mini", prompt=prompt, **{"temperature": 0, **fields})


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


@pytest.mark.parametrize("name", CASES)
def test_reference_cases_streamed_and_not(client, name):
    case, reference = CASES[name], CASES[name]["targets"]["target-autoround"]
    extra = {"chat_template_kwargs": case["chat_template_kwargs"], "return_token_ids": True}
    fields = {"tools": case["tools"], "max_tokens": case["max_tokens"], "extra_body": extra}
    whole = chat(client, case["messages"], **fields)
    assert (whole.prompt_token_ids, whole.choices[0].token_ids) == (case["prompt_token_ids"], reference["token_ids"])

    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat(client, case["messages"], stream=True, stream_options={"include_usage": True}, **fields):
        state.handle_chunk(chunk)
    functions = [call["function"] for call in reference["tool_calls"]]
    for answer in (whole, state.current_completion_snapshot):
        (choice,) = answer.choices
        assert (choice.message.content or None) == reference["content"]
        for field in ("reasoning", "reasoning_content"):
            assert getattr(choice.message, field, None) == reference["reasoning"]
        assert calls_of(choice.message) == [(each["name"], json.loads(each["arguments"])) for each in functions]
        assert choice.finish_reason == reference["finish_reason"]
        assert answer.usage.prompt_tokens == len(case["prompt_token_ids"])
        assert answer.usage.completion_tokens == len(reference["token_ids"])
        tokens = reference["token_ids"]
        thought = tokens.index(101) + 1 if reference["reasoning"] else 0  # token 101 is <channel|>
        assert answer.usage.completion_tokens_details.reasoning_tokens == thought


def test_a_streamed_tool_loop(client):
    messages, tools = user("What is the weather in Oslo?"), CASES["tool-call"]["tools"]
    with client.chat.completions.stream(model="mini", messages=messages, tools=tools, temperature=0) as stream:
        message = stream.get_final_completion().choices[0].message
    assert calls_of(message) == [("get_weather", {"city": "Oslo"})]
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "18 degrees and sunny"}
    answer = chat(client, [*messages, message, result], tools=tools)
    assert answer.choices[0].message.content == "It is 18 degrees and sunny in Oslo."


def test_tool_choice_none_keeps_a_tool_loop_s_cached_prompt_and_makes_no_call(client):
    case = CASES["tool-response"]
    answer = {"role": "assistant", "content": case["targets"]["target-autoround"]["content"]}
    messages = [*case["messages"], answer, *user("What is the weather in Oslo?")]
    free, barred = (
        chat(
            client,
            messages,
            tools=case["tools"],
            tool_choice=choice,
            max_tokens=30,
            extra_body={"return_token_ids": True},
        )
        for choice in ("auto", "none")
    )
    assert calls_of(free.choices[0].message) == [("get_weather", {"city": "Oslo"})]
    assert barred.usage.prompt_tokens_details.cached_tokens == free.usage.prompt_tokens - 1
    assert free.choices[0].token_ids[0] not in barred.choices[0].token_ids  # that token is <|tool_call>
    assert not barred.choices[0].message.tool_calls


def test_parallel_calls_can_be_turned_off(client):
    case = CASES["tool-calls-parallel"]
    (choice,) = chat(client, case["messages"], tools=case["tools"], parallel_tool_calls=False).choices
    assert (calls_of(choice.message), choice.finish_reason) == ([("get_weather", {"city": "Austin"})], "tool_calls")


def test_a_stream_has_a_chunk_for_each_token_and_ends_with_usage(server):
    body = {"messages": COUNT["messages"], "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    response = server.http.post("/v1/chat/completions", json=body)
    role, *tokens, usage = events_of(response)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert role["choices"][0]["delta"]["role"] == "assistant"
    assert [chunk["choices"][0]["finish_reason"] for chunk in tokens] == [None] * (len(COUNTED["token_ids"]) - 1) + [
        "stop"
    ]
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], len(tokens))

    body["stream_options"]["continuous_usage_stats"] = True
    counts = [
        chunk["usage"]["completion_tokens"] for chunk in events_of(server.http.post("/v1/chat/completions", json=body))
    ]
    assert counts == [*range(len(tokens) + 1), len(tokens)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "stop_reason"),
    [
        ({"stop": ", 7"}, "2, 3, 4, 5, 6", ", 7"),
        ({"stop": ["never", "0, 1", "12"]}, "2, 3, 4, 5, 6, 7, 8, 9, 1", "0, 1"),
        ({"stop": "5, 6", "include_stop_str_in_output": True}, "2, 3, 4, 5, 6", "5, 6"),
        ({"stop": "13, 14"}, COUNTED["content"], None),
        ({"stop_token_ids": [COUNTED["token_ids"][6]]}, "2, 3, ", COUNTED["token_ids"][6]),
    ],
)
def test_stops_cut_exactly_inside_an_accepted_block(client, stream, fields, text, stop_reason):
    answer = complete(client, max_tokens=100, stream=stream, extra_body=fields)
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join(choice.text for choice in choices) == text
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", stop_reason)


def test_length_limits(client):
    for answer in (chat(client, max_tokens=7), chat(client, max_tokens=50, max_completion_tokens=7)):
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("2, 3, 4", "length")
    assert complete(client).usage.completion_tokens == 16
    natural = len(COUNTED["token_ids"])
    assert chat(client, max_tokens=60, extra_body={"ignore_eos": True}).usage.completion_tokens == 60 > natural
    assert chat(client, max_tokens=60, extra_body={"min_tokens": 50}).usage.completion_tokens >= 50 > natural


def test_allowed_tokens(client):
    allowed = [200, 201, 202]
    answer = complete(client, temperature=1, extra_body={"allowed_token_ids": allowed, "return_token_ids": True})
    assert len(answer.choices[0].token_ids) == 16
    assert set(answer.choices[0].token_ids) <= set(allowed)


def test_logprobs_agree_with_the_reference_on_both_routes(client):
    case = CASES["code"]
    rows = case["targets"]["target-autoround"]["top_logprobs"]
    fields = {"max_tokens": len(rows), "extra_body": {"return_tokens_as_token_ids": True}}
    entries = chat(client, case["messages"], logprobs=True, top_logprobs=3, **fields).choices[0].logprobs.content
    legacy = complete(client, case["prompt_token_ids"], logprobs=3, **fields).choices[0].logprobs
    assert [entry.token for entry in entries] == legacy.tokens == [f"token_id:{row['ids'][0]}" for row in rows]
    for entry, logprob, named, row in zip(entries, legacy.token_logprobs, legacy.top_logprobs, rows, strict=True):
        best = pytest.approx(row["logprobs"][:3], abs=LOGPROB_TOLERANCE)
        assert [alternative.logprob for alternative in entry.top_logprobs] == best
        assert list(named.values()) == best
        assert (entry.logprob, logprob) == (entry.top_logprobs[0].logprob, max(named.values()))


def test_logprob_bytes_and_offsets_spell_the_text(client):
    case = CASES["repeat-multibyte"]
    entries = chat(client, case["messages"], logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == case["targets"]["target-autoround"]["text"]
    assert all(entry.top_logprobs == [] for entry in entries)
    (choice,) = complete(client, logprobs=0).choices
    tokens = choice.logprobs.tokens
    assert choice.logprobs.text_offset == [len("".join(tokens[:count])) for count in range(len(tokens))]
    assert "".join(tokens) == choice.text


def test_seeds_repeat_and_choices_differ(client):
    def texts(**fields):
        return [choice.text for choice in complete(client, **HOT, **fields).choices]

    three = texts(seed=7, n=3)
    assert len(set(three)) == 3
    assert texts(seed=7, n=3) == three
    assert texts(seed=7) == three[:1]
    assert texts() != texts()


def test_samplers_default_to_the_generation_config(client):
    def text(**samplers):
        fields = HOT | {"extra_body": HOT["extra_body"] | samplers}
        return complete(client, seed=1, **fields).choices[0].text

    assert text() == text(top_k=64, top_p=0.95) != text(top_k=-1, top_p=1)
    assert text(top_k=1) == text(min_p=1) == complete(client, max_tokens=12).choices[0].text


def test_a_batch_of_text_prompts_with_echo(client):
    prompts = [
        f"<|turn>user\nCount from {n} to 40.<turn|>\n<|turn>model\n<|channel>thought\n<channel|>" for n in (35, 38)
    ]
    answer = complete(client, prompts, n=2, echo=True, max_tokens=50)
    wanted = [prompts[0] + counting(35, 40)] * 2 + [prompts[1] + counting(38, 40)] * 2
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(wanted))


def test_concurrent_requests_get_their_own_answers(client):
    def count(first):
        return chat(client, user(f"Count from {first} to {first + 9}.")).choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count, range(10, 90, 10))) == [counting(first, first + 9) for first in range(10, 90, 10)]


def test_models(client):
    cards = [(model.id, model.root, model.max_model_len) for model in client.models.list()]
    assert cards == [("mini", str(TARGET), 4096), ("alias", str(TARGET), 4096)]
    assert client.completions.create(model="alias", prompt="Hi", max_tokens=1).model == "alias"
    with pytest.raises(openai.NotFoundError, match="The model `other` does not exist"):
        client.completions.create(model="other", prompt="Hi")


def test_render_gives_the_prompts_that_a_request_would_run(server):
    def rendered(route, **body):
        return server.http.post(f"/v1/{route}/render", json=body).json()

    case = CASES["tool-response"]
    assert rendered("chat/completions", messages=case["messages"], tools=case["tools"], stream=True) == {
        "token_ids": case["prompt_token_ids"]
    }
    assert rendered("responses", input=COUNT["messages"]) == {"token_ids": COUNT["prompt_token_ids"]}
    assert rendered("completions", prompt=[[5, 6], [7]]) == [{"token_ids": [5, 6]}, {"token_ids": [7]}]
    assert rendered("chat/completions", messages=[])["error"]["param"] == "messages"


def test_tokenize_and_detokenize(server):
    case = CASES["tool-call"]
    answer = server.http.post("/tokenize", json={"messages": case["messages"], "tools": case["tools"]}).json()
    tokens = case["prompt_token_ids"]
    assert (answer["tokens"], answer["count"], answer["max_model_len"]) == (tokens, len(tokens), 4096)
    text = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert server.http.post("/tokenize", json={"prompt": text}).json()["tokens"] == tokens
    assert server.http.post("/tokenize", json={"content": text.removeprefix("<bos>")}).json()["tokens"] == tokens
