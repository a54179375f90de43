"""Predicts the positions at which later prompts will diverge from a given prompt (its resume points).

To continue from a cached prefix, some layers need data as it was at the prefix's end: a sliding window's keys and
values, or a recurrent state. Later tokens normally overwrite both, so the engine is told where to keep them.
"""

from itertools import groupby, takewhile
from os.path import commonprefix

from ampflash.chat.conversation import Conversation
from ampflash.chat.markup import Markup, PromptWriter
from ampflash.chat.messages import Message
from ampflash.chat.tokenizer import Tokenizer
from ampflash.errors import RequestError

_LONGEST_EMPTY_REASONING = 8  # the most tokens in an empty reasoning block at a prompt's end
# A resume point is put after the tools' declarations only if at least this many tokens of the system turn follow them.
# Otherwise the resume point at the end of that turn is nearly as good.
_SHORTEST_OWN_SYSTEM_TEXT = 512


class ResumePoints:
    """Finds the token positions in a prompt at which later prompts will probably diverge from it.

    It looks for turn markers in the tokens, which is cheaper than rendering the likely next prompts.
    """

    def __init__(self, tokenizer: Tokenizer, writer: PromptWriter, markup: Markup) -> None:
        header = _model_header(writer)
        # `header` is the text that starts an assistant turn. Some templates end it by opening a reasoning block, which
        # earlier turns may lack. So only the text before that block is searched for.
        self._header = tuple(
            tokenizer.encode(header.partition(markup.reasoning.opener)[0] if markup.reasoning else header)
        )
        self._call_closer = tokenizer.token_id(markup.calls.closer) if markup.calls else None
        self._reasoning_opener = tokenizer.token_id(markup.reasoning.opener) if markup.reasoning else None
        self._loop_is_one_turn = markup.calls is not None and markup.calls.loop_is_one_turn

    def of(self, prompt: tuple[int, ...], conversation: Conversation) -> tuple[int, ...]:
        # The prompt's end. If the prompt ends in an empty or just opened reasoning block, use that block's start
        # instead, because the next turn's prompt will omit the block.
        tail = range(max(len(prompt) - _LONGEST_EMPTY_REASONING, 0), len(prompt))
        points = {next((place for place in tail if prompt[place] == self._reasoning_opener), len(prompt))}
        turns = [place for place, token in enumerate(prompt) if token == self._header[0]] if self._header else []
        points.update(self._shared_starts(prompt, turns, conversation))
        # The start of the first reply after the last user message. Once another user message arrives, the chat template
        # drops the reasoning from this reply and all later ones, so the next prompt diverges here.
        size = len(self._header)
        replies = [place + size for place in turns if prompt[place : place + size] == self._header]
        points.update(replies[-1 - self._turns_since_user(conversation) :][:1])
        return tuple(sorted(points - {0}))

    def _shared_starts(self, prompt: tuple[int, ...], turns: list[int], conversation: Conversation) -> list[int]:
        """The ends of the prefixes that other conversations may share: the tools, the first turn, all system turns.

        `turns` holds the position at which each turn starts.
        """
        system_turns = len(list(takewhile(lambda each: each.role in ("system", "developer"), conversation.messages)))
        if (count := min(max(system_turns, conversation.shows_tools), len(turns) - 1)) <= 0:
            return []
        # Qwen3.5's template puts the tools before the system text, which may differ between conversations. The tools'
        # section ends with a sample call, so search backwards for that call's closing token.
        before_text = range(turns[1] - _SHORTEST_OWN_SYSTEM_TEXT, 0, -1) if conversation.shows_tools else ()
        after_tools = next((place + 1 for place in before_text if prompt[place] == self._call_closer), turns[1])
        return [after_tools, turns[1], turns[count]]

    def _turns_since_user(self, conversation: Conversation) -> int:
        """Counts the model's turns since the last user message, without the turn that it is about to write."""
        roles = list(takewhile("user".__ne__, (message.role for message in reversed(conversation.messages))))
        if not self._loop_is_one_turn:
            return roles.count("assistant")
        by_model = [role in ("assistant", "tool") for role in ("assistant", *roles)]
        return sum(is_models for is_models, _ in groupby(by_model)) - 1


def _model_header(writer: PromptWriter) -> str:
    """The text that starts an assistant turn, such as "<|turn>model", found by rendering sample conversations."""
    question, answer = Message(role="user", content="?"), Message(role="assistant", content="!")

    def text(*messages: Message, opens_reply: bool = True) -> str:
        return "".join(writer.write(Conversation(messages=list(messages), add_generation_prompt=opens_reply)))

    try:
        asked, prompts = text(question, opens_reply=False), [text(question), text(question, answer, question)]
    except RequestError:
        return ""
    return commonprefix(prompts)[len(asked) :]  # noqa: RUF071
