"""Predicts the positions at which later prompts will diverge from a given prompt (its resume points).

A sliding-window layer can reuse a cached prefix only if it still has the keys and values of the window at that prefix's
end. It normally frees them as the window moves on, so the engine is told to keep them at each resume point.
"""

from itertools import groupby, takewhile
from os.path import commonprefix

from ampflash.chat.conversation import Conversation
from ampflash.chat.markup import Markup, PromptWriter
from ampflash.chat.messages import Message
from ampflash.chat.tokenizer import Tokenizer
from ampflash.errors import RequestError

_LONGEST_EMPTY_REASONING = 8  # the most tokens in an empty reasoning block at a prompt's end


class ResumePoints:
    """Finds the token positions in a prompt at which later prompts will probably diverge from it.

    It looks for turn markers in the tokens, which is cheaper than rendering the likely next prompts.
    """

    def __init__(self, tokenizer: Tokenizer, writer: PromptWriter, markup: Markup) -> None:
        self._header = tuple(tokenizer.encode(_model_header(writer)))
        self._reasoning_opener = tokenizer.token_id(markup.reasoning.opener) if markup.reasoning else None
        self._loop_is_one_turn = markup.calls is not None and markup.calls.loop_is_one_turn

    def of(self, prompt: tuple[int, ...], conversation: Conversation) -> tuple[int, ...]:
        # The prompt's end. If the prompt ends in an empty or just opened reasoning block, use that block's start
        # instead, because the next turn's prompt will omit the block.
        tail = range(max(len(prompt) - _LONGEST_EMPTY_REASONING, 0), len(prompt))
        points = {next((place for place in tail if prompt[place] == self._reasoning_opener), len(prompt))}
        turns = [place for place, token in enumerate(prompt) if token == self._header[0]] if self._header else []
        # The end of the system turn, which other conversations may share.
        if len(turns) > 1 and (conversation.shows_tools or conversation.messages[0].role in ("system", "developer")):
            points.add(turns[1])
        # The start of the first reply after the last user message. Once another user message arrives, the chat template
        # drops the reasoning from this reply and all later ones, so the next prompt diverges here.
        size = len(self._header)
        replies = [place + size for place in turns if prompt[place : place + size] == self._header]
        points.update(replies[-1 - self._turns_since_user(conversation) :][:1])
        return tuple(sorted(points - {0}))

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
