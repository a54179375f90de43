"""The tokens with which each model family marks reasoning and tool calls."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from ampflash.chat.tokenizer import Tokenizer
from ampflash.errors import StartupError


@dataclass(frozen=True)
class ReasoningMarkup:
    opener: str
    closer: str
    label: str = ""  # ordinary text that follows the opener
    gap: str = ""  # and that follows the closer


@dataclass(frozen=True)
class CallMarkup:
    opener: str
    closer: str
    # Matches a call up to its arguments' opening brace. Group 1 is the name.
    head: re.Pattern[str]
    # Reads a finished call whose head did not match: its name, and what follows its arguments' opening brace.
    recover: Callable[[str], tuple[str, str] | None]
    frame: tuple[str, str]  # what the template writes before a call's arguments, and after them
    separator: str = ""  # between two calls
    quote: str | None = None
    loop_is_one_turn: bool = False  # calls, their results and the answer share a turn
    # The family's template puts a message's text behind its calls' results, and then opens no turn for the reply.
    misplaces_text: bool = False


@dataclass(frozen=True)
class Markup:
    reasoning: ReasoningMarkup | None = None
    calls: CallMarkup | None = None

    @property
    def markers(self) -> list[str]:
        pairs = [marker for each in (self.reasoning, self.calls) if each for marker in (each.opener, each.closer)]
        return pairs + ([self.calls.quote] if self.calls and self.calls.quote else [])


def _recover_gemma_call(body: str) -> tuple[str, str] | None:
    without_arguments = re.fullmatch(r"call:([\w.:/-]+)(\(\))?", body.strip())
    return (without_arguments[1], "") if without_arguments else None


def _recover_json_call(body: str) -> tuple[str, str] | None:
    try:
        call = json.loads(body)
        name, arguments = call["name"], call.get("arguments") or call.get("parameters") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    usable = isinstance(name, str) and name.isprintable() and name and isinstance(arguments, dict)
    return (name, json.dumps(arguments)[1:]) if usable else None


_THINK = ReasoningMarkup("<think>", "</think>", gap="\n\n")
REASONING_PARSERS = {
    "gemma4": ReasoningMarkup("<|channel>", "<channel|>", "thought\n"),
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
}
TOOL_CALL_PARSERS = {
    "gemma4": CallMarkup(
        "<|tool_call>",
        "<tool_call|>",
        re.compile(r"\s*(?:call\s*:|:)?\s*([\w.:/-]+)\s*\{"),
        _recover_gemma_call,
        frame=("call:NAME", ""),
        quote='<|"|>',
        loop_is_one_turn=True,
        misplaces_text=True,
    ),
    "hermes": CallMarkup(
        "<tool_call>",
        "</tool_call>",
        re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*\{'),
        _recover_json_call,
        frame=('\n{"name": "NAME", "arguments": ', "}\n"),
        separator="\n",
    ),
}

_MarkupT = TypeVar("_MarkupT", ReasoningMarkup, CallMarkup)


def choose_markup(tokenizer: Tokenizer, reasoning_parser: str | None, tool_call_parser: str | None) -> Markup:
    """Where no parser is named, the vocabulary tells: a model has the tokens of the markup that it writes."""
    return Markup(
        _choose(REASONING_PARSERS, tokenizer, reasoning_parser, "--reasoning-parser"),
        _choose(TOOL_CALL_PARSERS, tokenizer, tool_call_parser, "--tool-call-parser"),
    )


def _choose(known: Mapping[str, _MarkupT], tokenizer: Tokenizer, name: str | None, flag: str) -> _MarkupT | None:
    fitting = {
        key: markup
        for key, markup in known.items()
        if None not in (tokenizer.token_id(markup.opener), tokenizer.token_id(markup.closer))
    }
    if not name:
        return next(iter(fitting.values()), None)
    if name not in fitting:
        problem = f"does not fit this model, which has no {known[name].opener} token" if name in known else "is unknown"
        raise StartupError(
            f"{flag} {name} {problem}. Leave the flag out, and the model's own is chosen among {', '.join(known)}."
        )
    return fitting[name]
