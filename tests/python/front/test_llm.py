"""Tests `ampflash.LLM`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ampflash
import pytest
from ampflash import EngineError, RequestError, SamplingParams, StartupError
from harness import CASES, LOGPROB_TOLERANCE, SPECULATORS, TARGET, counting, user

GREEDY = SamplingParams(temperature=0, max_tokens=100)
COUNT = CASES["count-short"]


def load(device, **options):
    return ampflash.LLM(TARGET, device=device, kv_cache_memory_bytes=2**28, **options)


@pytest.fixture(scope="module")
def llm(device):
    with load(device, speculative_config={"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}) as llm:
        yield llm


def test_generate_takes_one_prompt_or_several(llm):
    cases = [COUNT, CASES["repeat-multibyte"]]
    results = llm.generate([case["prompt_token_ids"] for case in cases], SamplingParams(temperature=0, n=2, logprobs=1))
    for result, case in zip(results, cases, strict=True):
        reference = case["targets"]["target-autoround"]
        assert result.prompt_token_ids == case["prompt_token_ids"]
        assert [(each.index, each.text) for each in result.outputs] == [
            (0, reference["content"]),
            (1, reference["content"]),
        ]
        first = result.outputs[0].logprobs[0][reference["token_ids"][0]]
        assert first.logprob == pytest.approx(reference["top_logprobs"][0]["logprobs"][0], abs=LOGPROB_TOLERANCE)
    text = "<|turn>user\nCount from 2 to 13.<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
    assert llm.generate(text, GREEDY) == llm.generate(COUNT["prompt_token_ids"], GREEDY)
    assert llm.generate([]) == []


def test_steering_as_over_http(llm):
    params = SamplingParams(temperature=0, structured_outputs={"choice": ["tea", "café"]}, logit_bias={5: -1})
    assert llm.generate("Hi", params)[0].outputs[0].text in ("tea", "café")
    case, choice = CASES["tool-calls-parallel"], {"type": "function", "function": {"name": "add"}}
    (reply,) = llm.chat(case["messages"], GREEDY, tools=case["tools"], tool_choice=choice)[0].outputs
    assert [call.name for call in reply.tool_calls] == ["add"]
    penalised = SamplingParams(temperature=0, max_tokens=100, repetition_penalty=100)
    assert (
        llm.chat(COUNT["messages"], penalised)[0].outputs[0].text
        != llm.chat(COUNT["messages"], GREEDY)[0].outputs[0].text
    )
    with pytest.raises(RequestError, match="exactly one of"):
        SamplingParams(structured_outputs={"regex": "a", "choice": ["a"]})


def test_chat_parses_reasoning_and_calls(llm):
    case = CASES["add-thinking"]
    (reply,) = llm.chat(case["messages"], GREEDY, chat_template_kwargs={"enable_thinking": True})[0].outputs
    reference = case["targets"]["target-autoround"]
    assert (reply.reasoning, reply.text) == (reference["reasoning"], reference["content"])
    (reply,) = llm.chat(CASES["tool-call"]["messages"], GREEDY, tools=CASES["tool-call"]["tools"])[0].outputs
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("get_weather", '{"city": "Lagos"}')]


def test_each_conversation_may_have_its_own_params(llm):
    results = llm.chat([COUNT["messages"]] * 2, [GREEDY, SamplingParams(temperature=0, stop=", 5")])
    assert [result.outputs[0].text for result in results] == [counting(2, 13), counting(2, 4)]


def test_streams_from_several_threads(llm):
    def count(last):
        return "".join(delta.text for delta in llm.stream(user(f"Count from 1 to {last}."), GREEDY))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count, (5, 9, 14))) == [counting(1, last) for last in (5, 9, 14)]


def test_leaving_a_stream_frees_its_place():
    with load("cpu", max_num_seqs=1) as llm:
        steps = []
        llm._generator.observers.append(steps.append)
        stream = llm.stream("Hi", SamplingParams(ignore_eos=True))
        next(stream)
        stream.close()
        assert llm.chat(COUNT["messages"], GREEDY)[0].outputs[0].text == counting(2, 13)
        assert [step.finish_reason for step in steps if step.finish_reason] == ["stop"]


def test_the_reply_may_fill_the_context_and_a_closed_model_says_so(device):
    with load(device, max_model_len=64, speculative_config={"model": SPECULATORS}) as llm:
        (reply,) = llm.generate([5] * 60, SamplingParams(ignore_eos=True))[0].outputs
        assert (llm.max_model_len, len(reply.token_ids), reply.finish_reason) == (64, 4, "length")
    with pytest.raises(EngineError, match="shut down"):
        llm.generate("Hi")
    llm.close()


def test_bad_input(llm):
    with pytest.raises(RequestError, match="top_p"):
        SamplingParams(top_p=2)
    with pytest.raises(RequestError, match="outside the vocabulary"):
        llm.generate([[5], [10**12]])
    with pytest.raises(RequestError, match="use `chat`"):
        llm.generate(user("Hi"))
    for call in (llm.generate, llm.stream, llm.chat):
        with pytest.raises(RequestError, match=r"a list of token ids|`messages`"):
            call({"prompt": "Hi"})
    with pytest.raises(RequestError, match="surrogate"):
        llm.generate("\ud83d")
    with pytest.raises(RequestError, match="messages"):
        llm.chat("Hi")
    with pytest.raises(StartupError, match="no option tensor_paralel_size"):
        ampflash.LLM(TARGET, tensor_paralel_size=2)
    with pytest.raises(StartupError, match="`speculative_config`"):
        ampflash.LLM(TARGET, speculative_config="ngram")


def test_imports_are_light():
    program = """
import sys, ampflash
assert not {"pydantic", "tokenizers", "ampflash._native"} & set(sys.modules)
from ampflash import *
import ampflash.api.server, ampflash.cli.bench, ampflash.quickstart
assert not {"torch", "transformers", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
