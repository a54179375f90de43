"""Tokenizes a text or a conversation, checks that it fits the context, and builds the request (Job)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ampflash.chat.conversation import Conversation
from ampflash.chat.history import with_one_result_per_call
from ampflash.chat.markup import Markup, PromptWriter
from ampflash.chat.segments import Marker, Segments, joined, without_start
from ampflash.chat.tokenizer import Tokenizer
from ampflash.errors import ContextOverflowError, RequestError
from ampflash.generation.constraints import answer_constraint, chat_constraint, without_calls
from ampflash.generation.job import Job, ReasoningState
from ampflash.generation.params import Sampling
from ampflash.generation.resume_points import ResumePoints
from ampflash.images.placement import ImagePlacer
from ampflash.specs.vision import Image

MAX_IMAGE_COPIES = 128  # the limit on (number of images) * `n`, as each of the `n` replies copies the pixels
# Coding agents send a large `max_tokens` whatever the prompt's length. So a chat request whose `max_tokens` does not
# fit in the context is still served, as long as there is room for this many reply tokens.
SHORTEST_CUT_REPLY = 1024


@dataclass(frozen=True)
class Prompts:
    tokenizer: Tokenizer
    writer: PromptWriter | None
    markup: Markup
    context: int
    vocab_size: int
    images: ImagePlacer

    def completion(self, prompt: str | Sequence[int], sampling: Sampling, *, add_special_tokens: bool = True) -> Job:
        needed = sampling.max_tokens or 1
        if isinstance(prompt, str):
            prompt = self._encoded([Marker(prompt)], sampling, needed, add_special_tokens)
        tokens = self._fitted(prompt, sampling.truncate_prompt_tokens, needed)
        return Job(prompt=tokens, sampling=sampling, constraint=answer_constraint(sampling))

    def chat(self, conversation: Conversation, sampling: Sampling, *, add_special_tokens: bool = False) -> Job:
        calls = self.markup.calls
        if conversation.offers_tools and calls is None:
            raise RequestError(
                "This model writes tool calls in no format that ampflash reads (Gemma-4's and Qwen's). "
                'Leave out `tools`, or set `tool_choice` to "none".',
                "tools",
            )
        segments, images = self._written(conversation)
        if sampling.n > 1 and sampling.n * len(images) > MAX_IMAGE_COPIES:
            raise RequestError(f"`n` times the number of images may be at most {MAX_IMAGE_COPIES}.", "n")
        asked = sampling.max_tokens or 1
        makes_room = sampling.truncate_prompt_tokens == -1 and asked < self.context
        needed = asked if makes_room else min(asked, SHORTEST_CUT_REPLY)
        whole = self._encoded(segments, sampling, needed, add_special_tokens, may_skip=not images)
        tokens, placed = self._fitted_with_images(*self.images.place(whole, images), sampling, needed)
        return Job(
            prompt=tokens,
            images=placed,
            sampling=without_calls(sampling, calls, self.tokenizer) if conversation.bars_calls else sampling,
            markup=self.markup if conversation.offers_tools else Markup(self.markup.reasoning),
            reasoning_state=self._reasoning_state(segments),
            include_reasoning=conversation.include_reasoning,
            functions={tool.function.name: tool.function for tool in conversation.tools},
            one_call_only=not conversation.parallel_tool_calls,
            constraint=chat_constraint(conversation, sampling, calls, self.tokenizer),
            resume_points=self._resume_points.of(tokens, conversation),
        )

    def chat_tokens(self, conversation: Conversation, *, add_special_tokens: bool = False) -> list[int]:
        """Tokenizes a conversation even if it exceeds the context: clients count tokens to learn how much to cut."""
        segments, images = self._written(conversation)
        tokens = [token for chunk in self.tokenizer.chunks(segments, add_special_tokens) for token in chunk]
        return self.images.place(tokens, images)[0]

    def check_token_ids(self, ids: Sequence[int], field: str) -> None:
        if (stray := next((token for token in ids if not 0 <= token < self.vocab_size), None)) is not None:
            raise RequestError(
                f"`{field}` holds the token id {stray}, outside the vocabulary of {self.vocab_size}.", field
            )

    @cached_property
    def _resume_points(self) -> ResumePoints:
        assert self.writer is not None
        return ResumePoints(self.tokenizer, self.writer, self.markup)

    def _written(self, conversation: Conversation) -> tuple[Segments, list[Image]]:
        if self.writer is None:
            raise RequestError("This model has no chat template. Pass one as --chat-template, or send a plain prompt.")
        if self.markup.reasoning and self.markup.reasoning.switch:
            conversation = conversation.with_thinking_switch_read(self.markup.reasoning.switch)
        # Reorder the tool results before `images.read` lists the images, which must be in the same order as their
        # placeholders in the prompt.
        if self.markup.calls and not self.markup.calls.names_results:
            conversation = conversation.model_copy(update={"messages": with_one_result_per_call(conversation.messages)})
        conversation, images = self.images.read(conversation)
        return joined(self.writer.write(conversation)), images

    def _encoded(
        self, segments: Segments, sampling: Sampling, needed: int, add_special_tokens: bool, *, may_skip: bool = True
    ) -> list[int]:
        """Tokenizes a prompt. Unless it will be truncated, raises ContextOverflowError once it exceeds the context.

        With `may_skip`, text that `truncate_prompt_tokens` would drop is not tokenized.
        """
        truncates = sampling.truncate_prompt_tokens and sampling.truncate_prompt_tokens <= self.context
        if truncates and may_skip and sum(map(len, segments)) > self.context:
            segments = without_start(segments, keep=self.context * self.tokenizer.longest_token)
        tokens: list[int] = []
        for chunk in self.tokenizer.chunks(segments, add_special_tokens):
            if chunk and len(tokens) > self.context and not truncates:
                raise ContextOverflowError(self.context, len(tokens) + len(chunk), needed, counted=False)
            tokens += chunk
        return tokens

    def _fitted(self, prompt: Sequence[int], keep: int | None, needed: int) -> tuple[int, ...]:
        if keep == -1:
            keep = max(self.context - needed, 1)
        tokens = tuple(prompt[-keep:] if keep else prompt)
        if not tokens:
            raise RequestError("The prompt is empty.", "prompt")
        if len(tokens) + needed > self.context:
            raise ContextOverflowError(self.context, len(tokens), needed)
        # If truncation cut off the BOS token, put it back. Gemma writes nonsense without it.
        if 1 < len(tokens) < len(prompt) and prompt[0] == self.tokenizer.bos:
            tokens = (prompt[0], *tokens[1:])
        self.check_token_ids(tokens, "prompt")
        return tokens

    def _fitted_with_images(
        self, whole: list[int], images: Sequence[Image], sampling: Sampling, needed: int
    ) -> tuple[tuple[int, ...], tuple[Image, ...]]:
        """Like `_fitted`, but if truncation would cut through an image, drops that whole image."""
        tokens = self._fitted(whole, sampling.truncate_prompt_tokens, needed)
        for image in images:
            if image.first <= len(whole) - len(tokens) < (end := image.first + image.tokens):
                tokens = self._fitted(whole, len(whole) - end, needed)
        cut = len(whole) - len(tokens)
        return tokens, tuple(replace(image, first=image.first - cut) for image in images if image.first > cut)

    def _reasoning_state(self, prompt: Segments) -> ReasoningState:
        markup = self.markup.reasoning
        last = max((index for index, segment in enumerate(prompt) if isinstance(segment, Marker)), default=None)
        marker, text = ("", "") if last is None else (prompt[last], "".join(prompt[last + 1 :]).strip())
        if markup is None or marker == markup.closer:
            return "closed"
        return "open" if (marker, text) == (markup.opener, markup.label.strip()) else "ahead"
