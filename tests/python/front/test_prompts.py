"""Conversations become the prompts that transformers makes of them."""

import time
import timeit
from dataclasses import replace
from os.path import commonprefix

import jinja2
import pytest
from ampflash import RequestError, StartupError
from ampflash.chat.conversation import Conversation
from ampflash.chat.markup import choose_markup
from ampflash.chat.template import ChatTemplate
from ampflash.generation.params import Sampling
from ampflash.schema import parse_request
from harness import CASES, TARGET, user
from vocabularies import prompts_of, qwen_like

TOOLS = CASES["tool-call"]["tools"]


@pytest.fixture(scope="module")
def prompts():
    return replace(prompts_of(TARGET, 4096), context=4096)


def rendered(prompts, messages, **fields):
    return prompts.render(parse_request(Conversation, {"messages": messages, **fields}))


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
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_thinking_is_off_unless_asked_for(prompts, fields, thinks):
    assert ("<|think|>" in rendered(prompts, user("Hi"), **fields)) == thinks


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
    messages = [*user("Count."), {"role": "assistant", "content": "n"}]  # "n" occurs in <turn|> too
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


def test_a_huge_text_is_refused_or_cut_without_being_tokenized_whole(prompts):
    with pytest.raises(RequestError, match="contains at least"):
        prompts.completion("word " * 6_000_000, Sampling())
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


def test_a_long_conversation_renders_as_in_transformers_and_in_linear_time(prompts):
    chat_template_utils = pytest.importorskip("transformers.utils.chat_template_utils")
    turn = [*user("Weather?"), *tool_step(1), *tool_step(2), {"role": "assistant", "content": "Fine."}]
    (reference,), _ = chat_template_utils.render_jinja_template(
        [turn * 5], chat_template=prompts.template.text, add_generation_prompt=True, bos_token="<bos>"
    )
    assert prompts.template.render(turn * 5) == reference

    def seconds(turns):
        return min(
            timeit.repeat(lambda: prompts.template.render(turn * turns), timer=time.thread_time, number=1, repeat=3)
        )

    assert seconds(400) < 20 * seconds(40)


@pytest.mark.parametrize(
    "body",
    [
        "{% if not n.done %}{{ i }}{% set n.done = i == 2 %}{% endif %}",
        "{% if n.done %}{% elif i == 2 %}{% set n.done = true %}{% else %}{{ i }}{% endif %}",
        "{% if not n.done %}{% set n.done = true %}{% else %}{{ i }}{% endif %}",
        "{% if loop.first %}{% else %}{{ i }}{% endif %}",
        "{% if not i.real %}{{ i }}{% endif %}",
    ],
)
def test_loops_are_cut_short_only_where_that_changes_nothing(body):
    text = "{% set n = namespace(done=false) %}{% for i in [1, 0, 2, 0, 3] %}" + body + "{% endfor %}"
    assert ChatTemplate(text, "a test", {}).render([]) == jinja2.Template(text).render()


def test_users_text_is_not_evaluated(prompts):
    assert "{{ 6 * 7 }}" in rendered(prompts, user("{{ 6 * 7 }}"))


@pytest.mark.parametrize(
    "text",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ namespace().__class__.__mro__ }}",
        "{{ namespace(m=messages).m.append(1) }}",
        "{% include 'a' %}",
    ],
)
def test_templates_are_sandboxed(text):
    with pytest.raises(RequestError, match="chat template cannot render"):
        ChatTemplate(text, "a test", {}).render(user("Hi"))


def test_templates_get_what_transformers_gives_them():
    chat_template_utils = pytest.importorskip("transformers.utils.chat_template_utils")
    text = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}\n  {% break %}\n{% endfor %}\n"
        "{{ messages | tojson(indent=2) }} {{ tools is none }} {{ strftime_now('%%') }}"
    )
    messages = user("<é>") * 2
    (reference,), _ = chat_template_utils.render_jinja_template([messages], chat_template=text)
    assert ChatTemplate(text, "a test", {}).render(messages) == reference


def test_a_broken_template_or_a_wrong_parser_stops_the_start(prompts):
    with pytest.raises(StartupError, match=r"mine\.jinja has a mistake on line 2"):
        ChatTemplate("\n{% if %}", "mine.jinja", {})
    with pytest.raises(StartupError, match="is empty"):
        ChatTemplate("", "mine.jinja", {})
    with pytest.raises(StartupError, match="--reasoning-parser qwen3 does not fit"):
        choose_markup(prompts.tokenizer, "qwen3", None)
    with pytest.raises(StartupError, match="--tool-call-parser pythonic is unknown"):
        choose_markup(prompts.tokenizer, None, "pythonic")
