"""`ampflash.LLM`, which runs the engine inside a Python program, without a server."""

from __future__ import annotations

import dataclasses
import operator
import os
import weakref
from collections.abc import Generator as Iteration
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import islice
from queue import SimpleQueue
from types import UnionType
from typing import Any

from ampflash.chat.conversation import Conversation
from ampflash.engine.sleep import Mode
from ampflash.errors import Error, RequestError, StartupError
from ampflash.generation.generator import Generator
from ampflash.generation.job import Job
from ampflash.generation.logprobs import PromptLogprobs
from ampflash.generation.outputs import Delta, RequestOutput, join_deltas
from ampflash.generation.params import SamplingParams, checked
from ampflash.generation.steps import Step
from ampflash.options import EngineOptions
from ampflash.schema import parse, parse_request

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
ToolChoice = str | Mapping[str, Any] | None
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. Several threads may use it at once, and their requests run together.

    `options` are the engine flags of `ampflash serve` in snake_case, such as `tensor_parallel_size=2` or
    `speculative_config={"model": "z-lab/gemma-4-31B-it-DFlash"}`. Raises StartupError.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        options.pop("trust_remote_code", None)  # accepted for vLLM's scripts, but a checkpoint's code is never run
        known = [field.name for field in dataclasses.fields(EngineOptions)]
        if unknown := [name for name in options if name not in known]:
            raise StartupError(f"LLM has no option {unknown[0]}. It takes {', '.join(known)}.")
        self._generator = Generator(parse(EngineOptions, _with_plain_paths({"model": model, **options}), "LLM"))
        self._close = weakref.finalize(self, self._generator.runner.close)

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._generator.prompts.context

    def generate(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None) -> list[RequestOutput]:
        """Continues one prompt or several, each a text or token ids. Gives one output for each, in order."""
        several = not isinstance(prompts, str | Mapping) and all(hasattr(prompt, "__len__") for prompt in prompts[:1])
        batch: Sequence[Any] = prompts if several else [prompts]
        params = _one_for_each(sampling_params, len(batch))
        return self._run(list(map(self._completion_job, batch, params)))

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or several, in OpenAI's format. Gives one output for each, in order."""
        batch: Sequence[Any] = messages if _starts_with(messages, list | tuple) else [messages]
        params = _one_for_each(sampling_params, len(batch))
        options = {"tools": tools, "tool_choice": tool_choice, "chat_template_kwargs": chat_template_kwargs}
        return self._run([self._chat_job(*pair, options) for pair in zip(batch, params, strict=True)])

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iteration[Delta, None, None]:
        """Yields a delta for each token of the reply to a prompt or a conversation. Closing the iterator cancels it."""
        params = sampling_params or SamplingParams()
        if params.prompt_logprobs is not None:
            raise RequestError("`prompt_logprobs` need `generate` or `chat`, not `stream`.", "prompt_logprobs")
        options = {"tools": tools, "tool_choice": tool_choice, "chat_template_kwargs": chat_template_kwargs}
        if _starts_with(prompt, Mapping):
            return self._deltas(self._chat_job(prompt, params, options))
        if any(options.values()):
            raise RequestError(
                "`tools`, `tool_choice` and `chat_template_kwargs` need a conversation, not a plain prompt."
            )
        return self._deltas(self._completion_job(prompt, params))

    def sleep(self, level: int = 1, mode: Mode = "abort") -> None:
        """Frees the card until `wake_up`, but keeps the cached prefixes. Needs `enable_sleep_mode=True`.

        Level 1 moves the weights to host memory, level 2 drops them, and level 0 only pauses. `mode` says whether
        unfinished requests are aborted, waited for, or kept until waking. New requests raise SleepError meanwhile.
        """
        self._generator.runner.sleeper.sleep(level, mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Ends `sleep`, and returns whether the model is now awake.

        With `tags`, it wakes only once this call and earlier ones have named both "weights" and "kv_cache".
        Raises SleepError, and stays asleep, if another program holds the card's memory.
        """
        return self._generator.runner.sleeper.wake_up(tags)

    def close(self) -> None:
        """Frees the model's memory. Unfinished and later requests raise EngineError."""
        self._close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _completion_job(self, prompt: Any, params: SamplingParams) -> Job:
        try:
            prompt = prompt if isinstance(prompt, str) else [operator.index(token) for token in prompt]
        except TypeError:
            raise RequestError("A prompt is a text or a list of token ids. For messages, use `chat`.") from None
        return self._generator.prompts.completion(prompt, checked(params))

    def _chat_job(self, messages: object, params: SamplingParams, options: Mapping[str, object]) -> Job:
        conversation = parse_request(Conversation, {"messages": messages, **options})
        return self._generator.prompts.chat(conversation, checked(params))

    def _steps(self, jobs: Sequence[Job]) -> Iteration[Step | PromptLogprobs, None, None]:
        steps: SimpleQueue[Step | PromptLogprobs | Error] = SimpleQueue()
        unfinished = sum(job.sampling.n for job in jobs)
        cancel = self._generator.start(jobs, steps.put)
        try:
            while unfinished:
                step = steps.get()
                if isinstance(step, Error):
                    raise step
                unfinished -= isinstance(step, Step) and step.finish_reason is not None
                yield step
        finally:
            cancel()

    def _deltas(self, job: Job) -> Iteration[Delta, None, None]:
        with closing(self._steps([job])) as steps:
            for step in steps:
                yield from step.deltas if isinstance(step, Step) else ()

    def _run(self, jobs: Sequence[Job]) -> list[RequestOutput]:
        replies: list[list[Step | PromptLogprobs]] = [[] for job in jobs for _ in range(job.sampling.n)]
        for step in self._steps(jobs):
            replies[step.index].append(step)
        remaining = iter(replies)
        return [_output(job, list(islice(remaining, job.sampling.n))) for job in jobs]


def _output(job: Job, results: Sequence[Sequence[Step | PromptLogprobs]]) -> RequestOutput:
    replies = [[step for step in reply if isinstance(step, Step)] for reply in results]
    outputs = (join_deltas([delta for step in reply for delta in step.deltas]) for reply in replies)
    return RequestOutput(
        prompt_token_ids=list(job.prompt),
        outputs=[dataclasses.replace(output, index=index) for index, output in enumerate(outputs)],
        prompt_logprobs=[row for part in results[0] if isinstance(part, PromptLogprobs) for row in part.rows] or None,
        num_cached_tokens=replies[0][0].cached_tokens,
    )


def _starts_with(items: object, kind: type | UnionType) -> bool:
    return isinstance(items, Sequence) and bool(items) and isinstance(items[0], kind)


def _with_plain_paths(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _with_plain_paths(inner) for key, inner in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _one_for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if len(params) != count or not all(isinstance(each, SamplingParams) for each in params):
        raise RequestError(f"`sampling_params` must be one SamplingParams, or one for each of the {count} prompts.")
    return params
