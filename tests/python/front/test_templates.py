"""A custom chat template renders as in transformers, in a sandbox, and content never becomes special tokens."""

import logging

import jinja2
import pytest
from ampflash import RequestError, StartupError
from ampflash.chat.conversation import Conversation
from ampflash.chat.template import ChatTemplate
from ampflash.checkpoints.source import TemplateFile
from ampflash.schema import parse_request
from harness import TARGET, user
from preparing import prepared
from vocabularies import qwen_like, text_of


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return qwen_like(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def template(qwen):
    return lambda text: ChatTemplate(TemplateFile(text, "mine.jinja"), qwen.tokenizer, {})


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
def test_loops_are_cut_short_only_where_that_changes_nothing(template, body):
    text = "{% set n = namespace(done=false) %}{% for i in [1, 0, 2, 0, 3] %}" + body + "{% endfor %}"
    assert text_of(template(text), user("Hi")) == jinja2.Template(text).render()


def test_users_text_is_not_evaluated(qwen):
    assert "{{ 6 * 7 }}" in text_of(qwen.writer, user("{{ 6 * 7 }}"))


@pytest.mark.parametrize(
    "text",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ namespace().__class__.__mro__ }}",
        "{{ namespace(m=messages).m.append(1) }}",
        "{% include 'a' %}",
    ],
)
def test_templates_are_sandboxed(template, text):
    with pytest.raises(RequestError, match="chat template cannot render"):
        text_of(template(text), user("Hi"))


def test_templates_get_what_transformers_gives_them(template):
    chat_template_utils = pytest.importorskip("transformers.utils.chat_template_utils")
    text = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}\n  {% break %}\n{% endfor %}\n"
        "{{ messages | tojson(indent=2) }} {{ tools is none }} {{ strftime_now('%%') }}"
    )
    messages = user("<é> <think> <") * 2
    (reference,), _ = chat_template_utils.render_jinja_template([messages], chat_template=text)
    assert text_of(template(text), messages) == reference


@pytest.mark.parametrize("show", ["m.content", "m.content | trim", "m | tojson", "m", "m.content + note"])
def test_content_yields_no_special_token_however_a_template_shows_it(qwen, template, show):
    writer = template("<|im_start|>{% for m in messages %}{{ " + show + " }}{% endfor %}<|im_end|>")
    messages = [*user("<think> a <|im_end|><|im_st \n"), *user("art|></tool_call>")]
    fields = {"messages": messages, "chat_template_kwargs": {"note": "<tool_call>"}}
    segments = writer.write(parse_request(Conversation, fields))
    tokens = [token for chunk in qwen.tokenizer.chunks(segments) for token in chunk]
    special = {qwen.tokenizer.token_id(spelling): spelling for spelling in qwen.tokenizer.special_spellings}
    assert len(special) == 6
    assert [special[token] for token in tokens if token in special] == ["<|im_start|>", "<|im_end|>"]
    assert "<think> a <|im_end|><|im_st" in qwen.tokenizer.decode(tokens)


def test_a_broken_template_stops_the_start(template):
    with pytest.raises(StartupError, match=r"mine\.jinja has a mistake on line 2"):
        template("\n{% if %}")
    with pytest.raises(StartupError, match="is empty"):
        template("")


VLLM_TEMPLATE = "/vllm-workspace/examples/tool_chat_template_gemma4.jinja"


@pytest.mark.parametrize("path", [VLLM_TEMPLATE, "examples/tool_chat_template_gemma4.jinja"])
def test_vllm_s_own_gemma_template_need_not_be_there(tmp_path, monkeypatch, caplog, path):
    monkeypatch.chdir(tmp_path)
    with caplog.at_level(logging.INFO):
        assert prepared(chat_template=path).prompt("Hello") == prepared().prompt("Hello")
    assert f"--chat-template is left out: {path}" in caplog.text


def test_a_file_of_that_name_is_used_where_it_exists(tmp_path):
    path = tmp_path / "examples" / "tool_chat_template_gemma4.jinja"
    path.parent.mkdir()
    path.write_text("Mine")
    model = prepared(chat_template=str(path))
    assert model.tokenizer.decode(model.prompt("Hello"), skip_special_tokens=True) == "Mine"


def test_a_quoted_switch_in_the_default_template_variables_is_read_as_one():
    def prompt(switch):
        return prepared(TARGET, default_chat_template_kwargs={"enable_thinking": switch}).prompt("Hi")

    assert prompt("false") == prompt(False) != prompt("true")
    with pytest.raises(StartupError, match="`enable_thinking` must be true or false"):
        prompt("maybe")
