"""Writes a conversation as a Gemma-4 prompt, following Google's chat template of July 2026.

It differs on purpose where that template drops input or writes a malformed prompt. See docs/chat-format.md.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ampflash.chat.conversation import Conversation
from ampflash.chat.formats.gemma4 import tokens
from ampflash.chat.formats.gemma4.declarations import write_declaration
from ampflash.chat.formats.gemma4.notation import write_value
from ampflash.chat.messages import Message
from ampflash.chat.segments import Segments
from ampflash.schema import Json

_TURN_NAMES = {"system": "system", "developer": "system", "user": "user", "assistant": "model", "tool": "model"}
_END_TURN = (tokens.END_TURN, "\n")
_OPEN_THOUGHT = (tokens.CHANNEL, tokens.THOUGHT)


@dataclass(frozen=True)
class PromptBuilder:
    defaults: Json  # default values of the template variables
    skips_thought: bool  # with thinking off, end the prompt with an empty thought block; False for E2B and E4B

    def write(self, conversation: Conversation) -> Segments:
        variables = self.defaults | conversation.template_variables
        thinking = variables.get("enable_thinking", False)
        no_thought = (*_OPEN_THOUGHT, tokens.END_CHANNEL) if self.skips_thought and not thinking else ()
        out: list[str] = [tokens.BOS]
        messages = _write_opening(out, conversation, thinking)
        last_question = max((index for index, each in enumerate(messages) if each.role == "user"), default=-1)
        turn = "system" if len(out) > 1 else None  # the role of the turn that is open
        in_tool_loop = False  # whether a tool result has been written, with at most system messages after it
        for index, message in enumerate(messages):
            if not turn == _TURN_NAMES[message.role] == "model":
                out += _END_TURN if turn else ()
                turn = _TURN_NAMES[message.role]
                out += (tokens.TURN, turn, "\n")
                if turn == "model" and in_tool_loop and not message.reasoning:
                    # A system message interrupted the tool loop, so the model wrote this message in a new turn, after
                    # a prompt that ended with `no_thought`. Repeat that, so that this prompt matches the cached prefix.
                    out += no_thought
            if message.reasoning and (
                index > last_question or (variables.get("preserve_thinking") and message.tool_calls)
            ):
                out += (*_OPEN_THOUGHT, message.reasoning, "\n", tokens.END_CHANNEL)
            _write_message(out, message, continued=conversation.continue_final_message and index == len(messages) - 1)
            in_tool_loop = message.role == "tool" or (in_tool_loop and turn == "system")
        last = conversation.messages[-1]
        if conversation.continue_final_message:
            return out
        if last.tool_calls:
            out.append(tokens.RESULT)  # the model also writes this token after its last call, to await results
        elif last.role == "tool":
            out += _OPEN_THOUGHT if thinking and conversation.opens_reply else ()
        else:
            out += _END_TURN
            out += (tokens.TURN, "model\n", *no_thought) if conversation.opens_reply else ()
        return out


def _write_opening(out: list[str], conversation: Conversation, thinking: bool) -> Sequence[Message]:
    """Writes the system turn, if there is one, without its end-of-turn token. Returns the remaining messages."""
    first, *rest = conversation.messages
    has_system = _TURN_NAMES[first.role] == "system"
    if has_system or thinking or conversation.shows_tools:
        out += (tokens.TURN, "system\n", *((tokens.THINK, "\n") if thinking else ()))
    if has_system:
        _write_message(out, first, continued=conversation.continue_final_message and not rest)
    for tool in conversation.tools if conversation.shows_tools else ():
        write_declaration(out, tool.function)
    return rest if has_system else conversation.messages


def _write_message(out: list[str], message: Message, *, continued: bool) -> None:
    parts = message.parts
    if message.role == "tool":
        out += (tokens.RESULT, f"response:{message.name}")
        text = {"value": "".join(part.text for part in parts)}
        write_value(out, text if message.result_fields is None else message.result_fields)
        out += (tokens.END_RESULT, *(tokens.IMAGE for part in parts if part.type == "image"))
        return
    for part in parts:
        keeps_its_end = continued and part is parts[-1]
        out.append(tokens.IMAGE if part.type == "image" else part.text.lstrip() if keeps_its_end else part.text.strip())
    for call in message.tool_calls:
        out += (tokens.CALL, f"call:{call.function.name}")
        write_value(out, call.function.arguments)
        out.append(tokens.END_CALL)
