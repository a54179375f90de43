"""OpenAI's /v1/completions."""

import codecs
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from pydantic import Field, StrictInt, field_validator

from ampflash.api.openai import OpenAIExchange, SharedFields
from ampflash.chat.tokenizer import Tokenizer
from ampflash.errors import RequestError
from ampflash.generation.logprobs import PromptLogprobs
from ampflash.generation.outputs import Delta, Logprob, with_tokens
from ampflash.generation.params import Sampling, SamplingWithOptionalReply
from ampflash.generation.prompts import Prompts
from ampflash.schema import Json, Many, parse_request

MAX_REPLIES = 1024  # per request: its number of prompts times its `n`


class _CompletionFields(SharedFields):
    prompt: Many[str | Many[StrictInt]] = Field(max_length=MAX_REPLIES)
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _batched(cls, prompt: Any) -> Any:
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if is_batch else [prompt]


class CompletionExchange(OpenAIExchange):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Json, model: str, prompts: Prompts) -> None:
        fields = parse_request(_CompletionFields, body)
        kind = SamplingWithOptionalReply if fields.echo or fields.prompt_logprobs is not None else Sampling
        # As in vLLM, `max_tokens` defaults to 16, and null means no limit.
        sampling = parse_request(kind, {"max_tokens": 16} | body)
        alternatives = fields.prompt_alternatives(sampling.logprobs)
        # With `echo`, the request's `logprobs` field also sets the number of alternatives shown for each prompt token.
        # So compute enough alternatives for both that field and `prompt_logprobs`.
        if fields.echo and alternatives is not None:
            alternatives = max(alternatives, sampling.logprobs or 0)
        sampling = sampling.model_copy(update={"prompt_logprobs": alternatives})
        if len(fields.prompt) * sampling.n > MAX_REPLIES:
            raise RequestError(f"A request may ask for at most {MAX_REPLIES} replies (prompts times `n`).", "n")
        jobs = [
            prompts.completion(prompt, sampling, add_special_tokens=fields.add_special_tokens)
            for prompt in fields.prompt
        ]
        super().__init__([replace(job, scores_each_reply=True) for job in jobs], model, fields)
        self._tokenizer = prompts.tokenizer
        self._choices_each = sampling.n
        self._echoes = [
            (prompt if isinstance(prompt, str) else prompts.tokenizer.decode(job.prompt)) if fields.echo else ""
            for prompt, job in zip(fields.prompt, jobs, strict=True)
        ]
        # For `echo` with logprobs: the character offset of each prompt token in the echoed text.
        self._echo_offsets = [
            array("l", _offsets(prompts.tokenizer, job.prompt, echo))
            for job, echo in zip(jobs, self._echoes, strict=True)
            if fields.echo and sampling.logprobs is not None
        ]
        self._opened: set[int] = set()  # the indexes of the replies whose echo has been written
        self._written: dict[int, int] = {}  # by reply index: the `text_offset` of the reply's next token
        self._held: dict[int, Json] = {}  # by reply index: the prompt's logprobs, kept for the first streamed event

    def echoed_logprob_lists(self, part: PromptLogprobs) -> Json:
        if not self._echo_offsets:
            return {}
        prompt_index, span = part.index // self._choices_each, slice(part.first, part.first + len(part.rows))
        rows = part.with_alternatives(self._alternatives or 0)
        return self._lists(self.jobs[prompt_index].prompt[span], rows, self._echo_offsets[prompt_index][span])

    def hold_for_first_event(self, part: PromptLogprobs) -> None:
        held = self._held.setdefault(part.index, {})
        for name, items in self.echoed_logprob_lists(part).items():
            held.setdefault(name, []).extend(items)

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        index = deltas[0].index
        prompt_index = index // self._choices_each
        choice: Json = {"text": "".join(delta.text for delta in deltas)}
        if index not in self._opened:
            self._opened.add(index)
            choice["text"] = self._echoes[prompt_index] + choice["text"]
            if self._fields.return_token_ids:
                choice["prompt_token_ids"] = self.jobs[prompt_index].prompt
        return choice if self.streamed else choice | {"prompt_logprobs": None}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        index, deltas = deltas[0].index, with_tokens(deltas)
        start = self._written.get(index, len(self._echoes[index // self._choices_each]))
        *offsets, self._written[index] = accumulate((len(delta.text) for delta in deltas), initial=start)
        lists = self._lists([delta.token_id for delta in deltas], [delta.logprobs for delta in deltas], offsets)
        held = self._held.pop(index, {})
        return {name: held.get(name, []) + items for name, items in lists.items()}

    def _lists(self, tokens: Sequence[int], rows: Sequence[dict[int, Logprob] | None], offsets: Sequence[int]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": list(offsets)}
        for token, row in zip(tokens, rows, strict=True):
            names = self._distinct_names([token, *(row or ())])
            columns["tokens"].append(names[token])
            columns["token_logprobs"].append(row and row[token].logprob)
            top = {names[other]: entry.logprob for other, entry in row.items()} if row else None
            columns["top_logprobs"].append(top)
        return columns

    def _distinct_names(self, ids: Sequence[int]) -> dict[int, str]:
        """Gives each token a unique name, because names are the keys of `top_logprobs`.

        Among tokens with the same text, the first keeps that text as its name.
        """
        tokens: dict[str, int] = {}
        for token in dict.fromkeys(ids):
            piece = self._tokenizer.piece(token)
            name = self._token_name(token, piece.text)
            if "\ufffd" in name and piece.data != name.encode():
                # The token holds an incomplete UTF-8 character. OpenAI names such a token by its bytes.
                name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece.data)
            tokens[f"token_id:{token}" if name in tokens else name] = token
        return {token: name for name, token in tokens.items()}


def _offsets(tokenizer: Tokenizer, prompt: Sequence[int], echo: str) -> Iterator[int]:
    """Each prompt token's character offset in the text `echo`.

    Offsets are counted back from the end of `echo`. The tokens and the text end alike but may start differently, since
    a <bos> may have been added to the tokens, or the first ones truncated away.
    """
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    lengths = [len(decoder.decode(tokenizer.piece(token).data)) for token in prompt]
    start = len(echo) - sum(lengths) - len(decoder.decode(b"", final=True))
    return (max(offset, 0) for offset in accumulate(lengths[:-1], initial=start))
