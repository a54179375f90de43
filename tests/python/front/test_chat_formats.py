"""Which chat format a model's replies are parsed in."""

from types import SimpleNamespace

import pytest
from ampflash.chat.formats import TOOL_CALL_PARSERS, choose_markup
from ampflash.checkpoints.source import TemplateFile
from ampflash.errors import StartupError

GEMMA = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>")
THINK, HERMES = ("<think>", "</think>"), ("<tool_call>", "</tool_call>")
JSON_CALLS = '<|im_start|>assistant <tool_call>{"name": "{{ name }}"}</tool_call>'
XML_CALLS = "<|im_start|>assistant <tool_call><function={{ name }}>\n<parameter={{ key }}>"


def markup_of(family, template, tokens, **parsers):
    tokenizer = SimpleNamespace(token_id={token: index for index, token in enumerate(tokens)}.get)
    file = template and TemplateFile(template, "the file")
    return choose_markup(file, SimpleNamespace(family=family), tokenizer, **parsers)


def openers(*model, **parsers):
    markup = markup_of(*model, **parsers)
    return tuple(part and part.opener for part in (markup.reasoning, markup.calls))


@pytest.mark.parametrize(
    ("family", "template", "tokens", "expected"),
    [
        pytest.param("gemma4", None, GEMMA, ("<|channel>", "<|tool_call>"), id="gemma"),
        pytest.param("gemma4", JSON_CALLS, GEMMA, ("<|channel>", "<|tool_call>"), id="template without its tokens"),
        pytest.param("gemma4", JSON_CALLS, THINK + HERMES, ("<think>", "<tool_call>"), id="another tokenizer"),
        pytest.param("llama", "<|turn>user", GEMMA, ("<|channel>", "<|tool_call>"), id="gemma's tokenizer"),
        pytest.param("qwen3", JSON_CALLS, THINK + HERMES, ("<think>", "<tool_call>"), id="qwen3"),
        pytest.param("llama", JSON_CALLS, HERMES, (None, "<tool_call>"), id="hermes fine-tune"),
        pytest.param("llama", "{{ messages }}", THINK, ("<think>", None), id="reasoning fine-tune"),
        pytest.param("llama", "<|start_header_id|>", (), (None, None), id="llama"),
        pytest.param("unknown", "{{ messages }}", THINK + HERMES, (None, None), id="tokens alone decide nothing"),
    ],
)
def test_the_template_or_else_the_family_decides(family, template, tokens, expected):
    assert openers(family, template, tokens) == expected


def test_xml_calls_are_told_from_json_calls_between_the_same_tokens():
    assert markup_of("qwen3", XML_CALLS, THINK + HERMES).calls is TOOL_CALL_PARSERS["qwen3_xml"]
    assert markup_of("qwen3_5", JSON_CALLS, THINK + HERMES).calls is TOOL_CALL_PARSERS["hermes"]
    assert markup_of("qwen3_5", None, THINK + HERMES).calls is TOOL_CALL_PARSERS["qwen3_coder"]


def test_a_named_parser_wins_if_the_model_has_its_tokens(caplog):
    assert markup_of("qwen3", XML_CALLS, THINK + HERMES, tool_call_parser="hermes").calls is TOOL_CALL_PARSERS["hermes"]
    assert "another format than --tool-call-parser hermes" in caplog.text
    with pytest.raises(StartupError, match="--reasoning-parser qwen3 does not fit"):
        openers("gemma4", None, GEMMA, reasoning_parser="qwen3")
    with pytest.raises(StartupError, match="--tool-call-parser pythonic is unknown"):
        openers("gemma4", None, GEMMA, tool_call_parser="pythonic")
