"""Tests that `prompt_logprobs`, `echo` and `max_tokens: 0` give responses shaped like vLLM's."""

import pytest
from ampflash import LLM, RequestError, SamplingParams
from harness import CASES, LOGPROB_TOLERANCE, TARGET, events_of, user

CODE = CASES["code"]
REFERENCE = CODE["targets"]["target-autoround"]
TEXT = "Repeat this text: wörld 😀 and the river"


def complete(server, **fields):
    response = server.http.post("/v1/completions", json={"temperature": 0, **fields})
    assert response.status_code == 200, response.text
    return events_of(response) if fields.get("stream") else response.json()


def test_a_reference_reply_sent_as_a_prompt_gets_the_reference_logprobs(server):
    start, prompt = len(CODE["prompt_token_ids"]), CODE["prompt_token_ids"] + REFERENCE["token_ids"]
    (choice,) = complete(server, prompt=prompt, prompt_logprobs=3, max_tokens=1)["choices"]
    first, *rows = choice["prompt_logprobs"]
    assert (first, choice["logprobs"]) == (None, None)
    assert [int(next(iter(row))) for row in rows] == prompt[1:]
    for token, row in zip(prompt[1:], rows, strict=True):
        assert sorted(entry["rank"] for entry in row.values()) == sorted({1, 2, 3, row[str(token)]["rank"]})
        assert all(list(entry) == ["logprob", "rank", "decoded_token"] for entry in row.values())
    for row, top in zip(rows[start - 1 :], REFERENCE["top_logprobs"], strict=False):
        entry = row[str(top["ids"][0])]
        assert (entry["rank"], entry["logprob"]) == (1, pytest.approx(top["logprobs"][0], abs=LOGPROB_TOLERANCE))


def test_echo_puts_the_prompt_before_the_reply_s_logprobs(server, client):
    fields = {"prompt": TEXT, "logprobs": 2, "max_tokens": 3, "cache_salt": "echo"}
    (plain,) = complete(server, **fields)["choices"]
    (echoed,) = complete(server, **fields, echo=True, prompt_logprobs=5)["choices"]
    lists, length = echoed["logprobs"], len(echoed["prompt_logprobs"])
    assert (echoed["text"], plain["prompt_logprobs"]) == (TEXT + plain["text"], None)
    assert [items[0] for items in lists.values()] == ["<bos>", None, None, 0]
    for name in ("tokens", "token_logprobs", "top_logprobs"):
        assert lists[name][length:] == plain["logprobs"][name]
    own = [next(iter(row.values())) for row in echoed["prompt_logprobs"][1:]]
    assert lists["token_logprobs"][1:length] == [entry["logprob"] for entry in own]
    assert [len(top) for top in lists["top_logprobs"][1:length]] == [2 + (entry["rank"] > 2) for entry in own]
    for name, offset in zip(lists["tokens"][1:], lists["text_offset"][1:], strict=True):
        assert name.startswith("bytes:") or echoed["text"].startswith(name, offset)
    answer = client.completions.create(model="mini", prompt=TEXT, echo=True, logprobs=2, max_tokens=0)
    assert answer.choices[0].logprobs.token_logprobs == lists["token_logprobs"][:length]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_several_prompts_and_replies_streamed_and_not(server, max_tokens):
    prompts = [[2], CASES["recall-2000"]["prompt_token_ids"][:600], [2, 300, 400]]
    fields = {"prompt": prompts, "n": 2, "echo": True, "logprobs": 0, "max_tokens": max_tokens, "ignore_eos": True}
    whole, chunks = complete(server, **fields), complete(server, **fields, stream=True)
    assert whole["usage"]["completion_tokens"] == 6 * max_tokens
    for index, choice in enumerate(whole["choices"]):
        length, lists = len(prompts[index // 2]), choice["logprobs"]
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert (len(choice["prompt_logprobs"]), choice["finish_reason"]) == (length, "length")
        assert {len(items) for items in lists.values()} == {length + max_tokens}
        assert len(parts[0]["logprobs"]["tokens"]) == length + min(max_tokens, 1)
        assert "".join(part["text"] for part in parts) == choice["text"]
        streamed = {name: [item for part in parts for item in part["logprobs"][name]] for name in lists}
        assert (streamed["tokens"], streamed["text_offset"]) == (lists["tokens"], lists["text_offset"])
        assert streamed["token_logprobs"][1:] == pytest.approx(lists["token_logprobs"][1:], abs=LOGPROB_TOLERANCE)


def test_echo_and_prompt_logprobs_each_get_their_own_number_of_alternatives(server):
    fields = {"echo": True, "logprobs": 2, "prompt_logprobs": 0, "max_tokens": 0, "return_token_ids": True}
    (choice,) = complete(server, prompt=TEXT, **fields)["choices"]
    assert {len(row) for row in choice["prompt_logprobs"][1:]} == {1}
    assert {len(top) for top in choice["logprobs"]["top_logprobs"][1:]} <= {2, 3}
    assert choice["token_ids"] == []


def test_no_reply_needs_a_prompt_to_show(server):
    assert complete(server, prompt=TEXT, echo=True, max_tokens=0)["choices"][0]["text"] == TEXT
    assert complete(server, prompt=TEXT, prompt_logprobs=0, max_tokens=0)["choices"][0]["text"] == ""
    for fields, param in [
        ({"max_tokens": 0}, "max_tokens"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    ]:
        response = server.http.post("/v1/completions", json={"prompt": TEXT, **fields})
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_chat_has_one_list_for_all_replies(server):
    def chat(messages, **fields):
        body = {"messages": messages, "temperature": 0, "max_tokens": 2, "return_token_ids": True}
        return server.http.post("/v1/chat/completions", json=body | fields).json()

    question = user("Count from 3 to 40.")
    answer = chat(question, n=2, prompt_logprobs=1)
    assert [row and int(next(iter(row))) for row in answer["prompt_logprobs"]] == [
        None,
        *answer["prompt_token_ids"][1:],
    ]
    assert not any("prompt_logprobs" in choice for choice in answer["choices"])
    assert chat(question)["prompt_logprobs"] is None
    begun = [*question, {"role": "assistant", "content": "3, 4,"}]
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    plain, echoed = chat(begun, **continued), chat(begun, **continued, echo=True)
    assert echoed["choices"][0]["message"]["content"] == "3, 4," + plain["choices"][0]["message"]["content"]
    assert {len(row) for row in echoed["prompt_logprobs"][1:]} == {1}


def test_in_python():
    prompt = CODE["prompt_token_ids"] + REFERENCE["token_ids"][:4]
    settings = [{"max_tokens": 0, "prompt_logprobs": 2}, {"max_tokens": 2, "prompt_logprobs": 0, "n": 2}, {}]
    with LLM(TARGET, device="cpu", max_num_batched_tokens=16, max_model_len=256) as llm:
        only, both, neither = llm.generate([prompt] * 3, [SamplingParams(**{"max_tokens": 1} | s) for s in settings])
        with pytest.raises(RequestError, match="prompt_logprobs"):
            llm.stream(prompt, SamplingParams(prompt_logprobs=1))
    assert (only.outputs[0].token_ids, only.outputs[0].finish_reason, neither.prompt_logprobs) == ([], "length", None)
    assert [len(output.token_ids) for output in both.outputs] == [2, 2]
    for result in (only, both):
        assert [row and next(iter(row)) for row in result.prompt_logprobs] == [None, *prompt[1:]]
        last, wanted = result.prompt_logprobs[-1][prompt[-1]], REFERENCE["top_logprobs"][3]["logprobs"][0]
        assert (last.rank, last.logprob) == (1, pytest.approx(wanted, abs=LOGPROB_TOLERANCE))
    with pytest.raises(RequestError, match="max_tokens"):
        SamplingParams(max_tokens=0)
