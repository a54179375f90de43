"""OpenAI's /v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field, StrictInt, field_validator

from ampflash.api.openai import OpenAIExchange, SharedFields
from ampflash.errors import RequestError
from ampflash.generation.outputs import Delta, Logprob
from ampflash.generation.params import Sampling
from ampflash.generation.prompts import Prompts
from ampflash.schema import Json, Many, parse_request

MAX_REPLIES = 1024  # prompts times n


class _CompletionFields(SharedFields):
    prompt: Many[str | Many[StrictInt]] = Field(max_length=MAX_REPLIES)
    add_special_tokens: bool = True
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _batched(cls, prompt: Any) -> Any:
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if is_batch else [prompt]


class CompletionExchange(OpenAIExchange):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Json, model: str, prompts: Prompts) -> None:
        fields = parse_request(_CompletionFields, body)
        # As in vLLM, an absent limit means 16 tokens and a null one means none.
        sampling = parse_request(Sampling, {"max_tokens": 16} | body)
        if len(fields.prompt) * sampling.n > MAX_REPLIES:
            raise RequestError(f"A request may ask for at most {MAX_REPLIES} replies (prompts times `n`).", "n")
        if fields.echo and sampling.logprobs is not None:
            raise RequestError("`echo` with `logprobs` is not supported: prompts get no logprobs.", "echo")
        jobs = [
            prompts.completion(prompt, sampling, add_special_tokens=fields.add_special_tokens)
            for prompt in fields.prompt
        ]
        super().__init__(jobs, model, fields)
        self._echoes = [
            (prompt if isinstance(prompt, str) else prompts.tokenizer.decode(job.prompt)) if fields.echo else ""
            for prompt, job in zip(fields.prompt, jobs, strict=True)
        ]
        self._written: dict[int, int] = {}  # characters so far, by reply

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        index = deltas[0].index
        prompt_index = index // self.jobs[0].sampling.n
        choice: Json = {}
        if index not in self._written:
            deltas = [replace(deltas[0], text=self._echoes[prompt_index] + deltas[0].text), *deltas[1:]]
            if self._fields.return_token_ids:
                choice["prompt_token_ids"] = self.jobs[prompt_index].prompt
        offsets = [self._written.get(index, 0)]
        for delta in deltas:
            offsets.append(offsets[-1] + len(delta.text))
        self._written[index] = offsets.pop()
        logprobs = None if self._alternatives is None else self._logprobs(deltas) | {"text_offset": offsets}
        return {"text": "".join(delta.text for delta in deltas), "logprobs": logprobs, **choice}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        rows = [(delta.token_id, delta.logprobs or {}) for delta in deltas]
        return {
            "tokens": [self._token_name(token, row[token]) for token, row in rows],
            "token_logprobs": [row[token].logprob for token, row in rows],
            "top_logprobs": [self._by_name(row) for _, row in rows],
        }

    def _by_name(self, row: dict[int, Logprob]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, entry in row.items():  # of two tokens that read alike, the likelier stays
            named.setdefault(self._token_name(token, entry), entry.logprob)
        return named
