"""Turns text, token ids or a conversation into a job that fits the context."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ampflash.chat.conversation import Conversation
from ampflash.chat.markup import Markup
from ampflash.chat.template import ChatTemplate
from ampflash.chat.tokenizer import Tokenizer
from ampflash.errors import ContextOverflowError, RequestError
from ampflash.generation.job import Job
from ampflash.generation.params import Sampling


@dataclass(frozen=True)
class Prompts:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    markup: Markup
    context: int
    vocab_size: int

    def completion(
        self,
        prompt: str | Sequence[int],
        sampling: Sampling,
        *,
        add_special_tokens: bool = True,
        truncate: int | None = None,
    ) -> Job:
        """`truncate` keeps that many of the prompt's last tokens; -1, as many as fit."""
        wanted = sampling.max_tokens or 1
        if truncate == -1:
            truncate = max(self.context - wanted, 1)
        if isinstance(prompt, str):
            prompt = self.encode(prompt, add_special_tokens=add_special_tokens, keep=truncate, output_tokens=wanted)
        tokens = tuple(prompt[-truncate:] if truncate else prompt)
        if not tokens:
            raise RequestError("The prompt is empty.", "prompt")
        if len(tokens) + wanted > self.context:
            raise ContextOverflowError(self.context, len(tokens), wanted)
        self.check_token_ids(tokens, "prompt")
        return Job(prompt=tokens, sampling=sampling)

    def chat(
        self,
        conversation: Conversation,
        sampling: Sampling,
        *,
        add_special_tokens: bool = False,
        truncate: int | None = None,
    ) -> Job:
        if conversation.offers_tools and self.markup.calls is None:
            raise RequestError(
                "This model writes tool calls in no format that ampflash reads (Gemma-4's and Qwen3's). "
                'Leave out `tools`, or set `tool_choice` to "none".',
                "tools",
            )
        text = self.render(conversation)
        reasoning = self.markup.reasoning
        return replace(
            self.completion(text, sampling, add_special_tokens=add_special_tokens, truncate=truncate),
            markup=self.markup if conversation.offers_tools else Markup(reasoning),
            starts_in_reasoning=reasoning is not None
            and text.rstrip().endswith((reasoning.opener + reasoning.label).rstrip()),
            include_reasoning=conversation.include_reasoning,
            one_call_only=not conversation.parallel_tool_calls,
        )

    def check_token_ids(self, ids: Sequence[int], field: str) -> None:
        if (stray := next((token for token in ids if not 0 <= token < self.vocab_size), None)) is not None:
            raise RequestError(
                f"`{field}` holds the token id {stray}, outside the vocabulary of {self.vocab_size}.", field
            )

    def render(self, conversation: Conversation) -> str:
        if self.template is None:
            raise RequestError("This model has no chat template. Pass one as --chat-template, or send a plain prompt.")
        if self.markup.calls is not None and self.markup.calls.misplaces_text:
            conversation = conversation.with_text_before_calls()
        return conversation.render(self.template)

    def encode(
        self, text: str, *, add_special_tokens: bool = False, keep: int | None = None, output_tokens: int = 0
    ) -> list[int]:
        """A text that cannot fit the context however it is split is refused, or cut, without being tokenized."""
        if len(text) > self.context and len(text) > (most := self.context * self.tokenizer.longest_token):
            if keep is None or keep > self.context:
                fewest = -(-len(text) // self.tokenizer.longest_token)
                raise ContextOverflowError(self.context, fewest, output_tokens, counted=False)
            text = text[-most:]
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
