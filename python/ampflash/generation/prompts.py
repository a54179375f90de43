"""Turns text, token ids or a conversation into a job that fits the context."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ampflash.chat.conversation import Conversation
from ampflash.chat.markup import Markup
from ampflash.chat.template import ChatTemplate
from ampflash.chat.tokenizer import Tokenizer
from ampflash.engine.specs.vision import Image
from ampflash.errors import ContextOverflowError, RequestError
from ampflash.generation.constraints import answer_constraint, chat_constraint, without_calls
from ampflash.generation.job import Job, ReasoningState
from ampflash.generation.params import Sampling
from ampflash.generation.resume_points import ResumePoints
from ampflash.images.placement import ImagePlacer

MAX_IMAGE_COPIES = 128  # each reply holds its own pixels


@dataclass(frozen=True)
class Prompts:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    markup: Markup
    context: int
    vocab_size: int
    images: ImagePlacer

    def completion(self, prompt: str | Sequence[int], sampling: Sampling, *, add_special_tokens: bool = True) -> Job:
        tokens = self._fitted(prompt, sampling, add_special_tokens)
        return Job(prompt=tokens, sampling=sampling, constraint=answer_constraint(sampling))

    def chat(self, conversation: Conversation, sampling: Sampling, *, add_special_tokens: bool = False) -> Job:
        calls = self.markup.calls
        if conversation.offers_tools and calls is None:
            raise RequestError(
                "This model writes tool calls in no format that ampflash reads (Gemma-4's and Qwen3's). "
                'Leave out `tools`, or set `tool_choice` to "none".',
                "tools",
            )
        text = self.render(conversation)
        if urls := conversation.image_urls:
            tokens, images = self._fitted_with_images(text, urls, sampling, add_special_tokens)
        else:
            tokens, images = self._fitted(text, sampling, add_special_tokens), ()
        return Job(
            prompt=tokens,
            images=images,
            sampling=without_calls(sampling, calls, self.tokenizer) if conversation.bars_calls else sampling,
            markup=self.markup if conversation.offers_tools else Markup(self.markup.reasoning),
            reasoning_state=self._reasoning_state(text.rstrip()),
            include_reasoning=conversation.include_reasoning,
            one_call_only=not conversation.parallel_tool_calls,
            constraint=chat_constraint(conversation, sampling, calls, self.tokenizer),
            resume_points=self._resume_points.of(tokens, conversation),
        )

    def chat_tokens(self, conversation: Conversation, *, add_special_tokens: bool = False) -> list[int]:
        tokens = self.encode(self.render(conversation), add_special_tokens=add_special_tokens)
        return self.images.place(tokens, conversation.image_urls)[0]

    @cached_property
    def _resume_points(self) -> ResumePoints:
        assert self.template is not None
        return ResumePoints(self.tokenizer, self.template, self.markup)

    def _fitted(self, prompt: str | Sequence[int], sampling: Sampling, add_special_tokens: bool) -> tuple[int, ...]:
        wanted, keep = sampling.max_tokens or 1, sampling.truncate_prompt_tokens
        if keep == -1:
            keep = max(self.context - wanted, 1)
        if isinstance(prompt, str):
            prompt = self.encode(prompt, add_special_tokens=add_special_tokens, keep=keep, output_tokens=wanted)
        tokens = tuple(prompt[-keep:] if keep else prompt)
        if not tokens:
            raise RequestError("The prompt is empty.", "prompt")
        if len(tokens) + wanted > self.context:
            raise ContextOverflowError(self.context, len(tokens), wanted)
        if 1 < len(tokens) < len(prompt) and prompt[0] == self.tokenizer.bos:  # without it Gemma writes nonsense
            tokens = (prompt[0], *tokens[1:])
        self.check_token_ids(tokens, "prompt")
        return tokens

    def _fitted_with_images(
        self, text: str, urls: Sequence[str], sampling: Sampling, add_special_tokens: bool
    ) -> tuple[tuple[int, ...], tuple[Image, ...]]:
        """Truncation drops an image whole, or not at all."""
        if sampling.n > 1 and sampling.n * len(urls) > MAX_IMAGE_COPIES:
            raise RequestError(f"`n` times the number of images may be at most {MAX_IMAGE_COPIES}.", "n")
        whole, images = self.images.place(self.encode(text, add_special_tokens=add_special_tokens), urls)
        tokens = self._fitted(whole, sampling, add_special_tokens)
        for image in images:
            if image.first <= len(whole) - len(tokens) < (end := image.first + image.tokens):
                shorter = sampling.model_copy(update={"truncate_prompt_tokens": len(whole) - end})
                tokens = self._fitted(whole, shorter, add_special_tokens)
        cut = len(whole) - len(tokens)
        return tokens, tuple(replace(image, first=image.first - cut) for image in images if image.first > cut)

    def _reasoning_state(self, prompt: str) -> ReasoningState:
        markup = self.markup.reasoning
        if markup is None or prompt.endswith(markup.closer):
            return "closed"
        return "open" if prompt.endswith((markup.opener + markup.label).rstrip()) else "ahead"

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
