"""Conversations and texts become jobs that fit the context."""

from dataclasses import replace
from os.path import commonprefix

import pytest
from ampflash import RequestError
from ampflash.chat.conversation import Conversation
from ampflash.generation.params import Sampling
from ampflash.schema import parse_request
from harness import CASES, TARGET, user
from vocabularies import prompts_of, qwen_like

TOOLS = CASES["tool-call"]["tools"]


@pytest.fixture(scope="module")
def prompts():
    return replace(prompts_of(TARGET, 4096), context=4096)


def rendered(prompts, messages, **fields):
    return prompts.tokenizer.decode(prompts.chat_tokens(parse_request(Conversation, {"messages": messages, **fields})))


@pytest.mark.parametrize("name", CASES)
def test_prompt_ids_equal_the_reference(prompts, name):
    job = prompts.chat(parse_request(Conversation, CASES[name]), Sampling())
    assert list(job.prompt) == CASES[name]["prompt_token_ids"]


def test_typed_parts_and_the_developer_role_read_as_plain_messages(prompts):
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    plain = rendered(prompts, [{"role": "system", "content": "Be\nbrief."}, *user("Hi")])
    assert rendered(prompts, [{"role": "developer", "content": parts, "name": None}, *user("Hi")]) == plain


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "none"}, False),
        *(({"reasoning_effort": word}, False) for word in ("off", "None", " Disabled", "false", False)),
        *(({"chat_template_kwargs": {"enable_thinking": word}}, False) for word in ("false", "No", 0, None)),
        ({"chat_template_kwargs": {"enable_thinking": "true"}}, True),
        ({"enable_thinking": True}, True),
        ({"reasoning": {"effort": "high"}}, True),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_thinking_is_off_unless_asked_for(prompts, fields, thinks):
    assert ("<|think|>" in rendered(prompts, user("Hi"), **fields)) == thinks


def test_a_switch_that_is_neither_on_nor_off_is_refused(prompts):
    with pytest.raises(RequestError, match="`enable_thinking` must be true or false"):
        rendered(prompts, user("Hi"), chat_template_kwargs={"enable_thinking": "maybe"})


def test_the_think_token_turns_thinking_on_where_it_opens_the_system_message(prompts):
    def job(system, **fields):
        messages = [{"role": "system", "content": system}, *user("Hi")]
        return prompts.chat(parse_request(Conversation, {"messages": messages, **fields}), Sampling())

    assert job("<|think|>Be brief.") == job("Be brief.", reasoning_effort="low")
    assert prompts.tokenizer.token_id("<|think|>") not in job("Never write <|think|>.").prompt


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_a_reply_after_a_tool_result_starts_inside_the_reasoning(prompts, field):
    question, call, result = CASES["tool-response"]["messages"]
    fields = {"messages": [question, call | {field: "Ask."}, result], "tools": TOOLS, "reasoning_effort": "low"}
    job = prompts.chat(parse_request(Conversation, fields), Sampling())
    assert job.reasoning_state == "open"
    assert "<|channel>thought\nAsk.\n<channel|>" in prompts.tokenizer.decode(job.prompt)


def test_text_beside_a_call_stays_before_it_and_the_turn_stays_open(prompts):
    question, call, result = CASES["tool-response"]["messages"]
    silent = rendered(prompts, [question, call, result], tools=TOOLS)
    spoken = rendered(prompts, [question, call | {"content": "Let me look."}, result], tools=TOOLS)
    assert spoken == silent.replace("<|tool_call>", "Let me look.<|tool_call>")


def test_tool_choice_none_hides_tools_that_were_never_called(prompts):
    assert rendered(prompts, user("Hi"), tools=TOOLS, tool_choice="none") == rendered(prompts, user("Hi"))


def test_a_final_message_can_be_continued(prompts):
    messages = [*user("Count."), {"role": "assistant", "content": "n"}]  # "n" also occurs in the closing <turn|>
    assert rendered(prompts, messages, continue_final_message=True).endswith("<|turn>model\nn")


def test_a_raw_gemma_prompt_gets_exactly_one_bos(prompts):
    plain = prompts.completion("Hi", Sampling(), add_special_tokens=False).prompt
    assert (
        prompts.completion("Hi", Sampling()).prompt == prompts.completion("<bos>Hi", Sampling()).prompt == (2, *plain)
    )


def test_the_context_is_usable_to_its_last_token(prompts):
    assert len(prompts.completion([5] * 4000, Sampling(max_tokens=96)).prompt) == 4000
    with pytest.raises(RequestError, match=r"maximum context length is 4096 tokens.* 97 output .* 4000 input"):
        prompts.completion([5] * 4000, Sampling(max_tokens=97))
    assert prompts.completion(range(4096), Sampling(max_tokens=96, truncate_prompt_tokens=-1)).prompt == tuple(
        range(96, 4096)
    )


def test_a_chats_limit_is_cut_to_the_room_left_unless_that_is_little(prompts):
    def job(words, max_tokens):
        conversation = parse_request(Conversation, {"messages": user("the " * words)})
        return prompts.chat(conversation, parse_request(Sampling, {"max_tokens": max_tokens}))

    most_words = 4096 - 1024 - (len(job(10, 1).prompt) - 10)
    assert len(job(most_words, 32_000).prompt) == 4096 - 1024
    with pytest.raises(RequestError, match="maximum context length is 4096 tokens"):
        job(most_words + 1, 32_000)
    assert job(4000, -1).sampling.max_tokens is None
    long_chat = parse_request(Conversation, {"messages": user("the " * 5000)})
    assert len(prompts.chat(long_chat, Sampling(max_tokens=2000, truncate_prompt_tokens=-1)).prompt) == 2096


def test_a_huge_text_is_refused_or_cut_without_being_tokenized_whole(prompts):
    with pytest.raises(RequestError, match="contains at least") as refusal:
        prompts.completion("word " * 6_000_000, Sampling())
    assert refusal.value.prompt_tokens < 100_000
    with pytest.raises(RequestError, match="contains at least") as refusal:
        prompts.chat(parse_request(Conversation, {"messages": user("1,2\n" * 1000) * 2000}), Sampling())
    assert refusal.value.prompt_tokens < 200_000
    cut = prompts.completion("word " * 6_000_000 + "end", Sampling(truncate_prompt_tokens=50)).prompt
    assert len(cut) == 50
    assert prompts.tokenizer.decode(cut).endswith("word end")


def test_a_truncated_prompt_keeps_its_bos(prompts):
    assert prompts.completion([2, 7, 8, 9, 10], Sampling(truncate_prompt_tokens=3)).prompt == (2, 9, 10)


@pytest.mark.parametrize("rest", ["", "\nBe brief."])
def test_claude_codes_billing_header_is_dropped_behind_a_proxy_too(prompts, rest):
    system = {"role": "system", "content": f"x-anthropic-billing-header: cc_version=2.1; cch=7f3;{rest}"}
    plain = [{"role": "system", "content": "Be brief."}] if rest else []
    assert rendered(prompts, [system, *user("Hi")]) == rendered(prompts, [*plain, *user("Hi")])


def tool_step(number):
    call = {"id": f"c{number}", "function": {"name": "get_weather", "arguments": {"city": f"City {number}"}}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "sunny"}
    return [{"role": "assistant", "reasoning": "Ask.", "tool_calls": [call]}, result]


@pytest.mark.parametrize("family", ["gemma", "qwen"])
@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("steps", [0, 2])
def test_resume_points_lie_where_later_prompts_part(prompts, tmp_path, family, thinking, steps):
    prompts = prompts if family == "gemma" else qwen_like(tmp_path)

    def job(messages):
        fields = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": thinking}}
        return prompts.chat(parse_request(Conversation, fields), Sampling())

    answer = {"role": "assistant", "content": "Yes."}
    messages = [*user("One?"), answer, *user("Two?"), *(message for n in range(steps) for message in tool_step(n))]
    call, result = tool_step(9)
    followers = [
        user("Another chat"),
        [*messages, answer, *user("Three?")],
        [*messages, call | {"reasoning": None}, result],
    ]
    first = job(messages)
    other_chat, *shared = (len(commonprefix([first.prompt, job(each).prompt])) for each in followers)  # noqa: RUF071
    after_tools, *later = first.resume_points
    assert later == sorted(set(shared))
    assert prompts.tokenizer.decode(first.prompt[after_tools:other_chat], skip_special_tokens=True) == "user\n"


def test_a_reply_between_system_messages_is_reused(prompts):
    """The next prompt must extend the last one, even when a system message follows each tool result (Claude Code)."""

    def prompt(steps):
        reminder = {"role": "system", "content": "Keep going."}
        messages = [message for n in range(steps) for message in (*tool_step(n), reminder)]
        messages = user("Go.") + [each | {"reasoning": None} for each in messages]
        return rendered(prompts, messages, tools=TOOLS)

    reply = '<|tool_call>call:get_weather{city:<|"|>City 1<|"|>}<tool_call|><|tool_response>'
    assert prompt(2).startswith(prompt(1) + reply)
    assert prompt(3).startswith(prompt(2))
