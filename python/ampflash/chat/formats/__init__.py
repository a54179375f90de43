"""Lists the supported chat formats, and chooses the one that a model uses."""

import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from ampflash.chat.formats import gemma4, qwen3, qwen3_xml
from ampflash.chat.markup import CallMarkup, ChatFormat, Markup, PromptWriter, ReasoningMarkup
from ampflash.chat.template import ChatTemplate
from ampflash.chat.thinking import TemplateVariables
from ampflash.chat.tokenizer import Tokenizer
from ampflash.checkpoints.source import TemplateFile
from ampflash.errors import StartupError
from ampflash.schema import parse
from ampflash.specs import DecoderSpec

logger = logging.getLogger(__name__)

# The first format whose `template_signature` is found in the chat template wins, so more specific ones come first.
FORMATS = (gemma4.FORMAT, qwen3_xml.FORMAT, qwen3.FORMAT)
REASONING_PARSERS = {"gemma4": gemma4.REASONING, "qwen3": qwen3.REASONING, "deepseek_r1": qwen3.REASONING}
TOOL_CALL_PARSERS = {
    "gemma4": gemma4.CALLS,
    "hermes": qwen3.CALLS,
    "qwen3_coder": qwen3_xml.CALLS,
    "qwen3_xml": qwen3_xml.CALLS,
}

_MarkupT = TypeVar("_MarkupT", ReasoningMarkup, CallMarkup)


def choose_writer(
    template: TemplateFile | None, decoder: DecoderSpec, tokenizer: Tokenizer, defaults: Mapping[str, Any]
) -> PromptWriter | None:
    """Chooses what turns conversations into prompts: a built-in builder or the Jinja template. None if neither exists.

    `defaults` is the value of --default-chat-template-kwargs.
    """
    variables = parse(TemplateVariables, dict(defaults), "--default-chat-template-kwargs")
    chat_format = _format_of(template, decoder, tokenizer)
    writer = chat_format and chat_format.own_writer and chat_format.own_writer(template, decoder, tokenizer, variables)
    return writer or (ChatTemplate(template, tokenizer, variables) if template else None)


def choose_markup(
    template: TemplateFile | None,
    decoder: DecoderSpec,
    tokenizer: Tokenizer,
    reasoning_parser: str | None = None,
    tool_call_parser: str | None = None,
) -> Markup:
    """Chooses how reasoning and tool calls are recognised in replies: as the flags say, or else by the chat format."""
    chat_format = _format_of(template, decoder, tokenizer)
    own = chat_format.markup if chat_format else Markup()
    markup = Markup(
        _choose(own.reasoning, REASONING_PARSERS, tokenizer, reasoning_parser, "--reasoning-parser"),
        _choose(own.calls, TOOL_CALL_PARSERS, tokenizer, tool_call_parser, "--tool-call-parser"),
    )
    if tool_call_parser and own.calls not in (None, markup.calls):
        logger.warning(
            "The chat template has another format than --tool-call-parser %s, so calls may come back as text. Leave "
            "the flag out to follow the template.",
            tool_call_parser,
        )
    return markup


def _format_of(template: TemplateFile | None, decoder: DecoderSpec, tokenizer: Tokenizer) -> ChatFormat | None:
    """Detects the chat format from the template, or else from the model family.

    The template comes first, because a fine-tune may use another family's format. A match by template counts only if
    the tokenizer has that format's reasoning tokens or its tool-call tokens.
    """
    by_template = [
        each
        for each in FORMATS
        if template and each.template_signature.search(template.text)
        if _has_tokens(each.markup.reasoning, tokenizer) or _has_tokens(each.markup.calls, tokenizer)
    ]
    return next(iter(by_template + [each for each in FORMATS if decoder.family in each.families]), None)


def _has_tokens(markup: ReasoningMarkup | CallMarkup | None, tokenizer: Tokenizer) -> bool:
    return markup is not None and None not in (tokenizer.token_id(markup.opener), tokenizer.token_id(markup.closer))


def _choose(
    own: _MarkupT | None, known: Mapping[str, _MarkupT], tokenizer: Tokenizer, name: str | None, flag: str
) -> _MarkupT | None:
    chosen = known.get(name) if name else own
    if _has_tokens(chosen, tokenizer):
        return chosen
    if not name:
        return None
    problem = f"does not fit this model, which has no {chosen.opener} token" if chosen else "is unknown"
    raise StartupError(
        f"{flag} {name} {problem}. Leave the flag out, and the model's own is chosen among {', '.join(known)}."
    )
