"""Runs requests (Jobs) on the engine and streams their output. The HTTP server and `ampflash.LLM` both use it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ampflash.engine.runner import Runner
from ampflash.engine.sleep import IdleSleep
from ampflash.generation.grammars import Grammars
from ampflash.generation.job import Job
from ampflash.generation.listener import ReplyListener
from ampflash.generation.prompts import Prompts
from ampflash.generation.requests import Requests
from ampflash.generation.steps import Deliver, DeliverProgress, Step
from ampflash.images.placement import ImagePlacer
from ampflash.key_scope import scoped_salt
from ampflash.options import EngineOptions
from ampflash.startup.disk_cache import with_disk_cache
from ampflash.startup.prepare import PreparedModel, prepare


class Generator:
    def __init__(self, options: EngineOptions, prepared: PreparedModel | None = None) -> None:
        prepared = prepared or prepare(options, need_tokenizer=True)
        tokenizer, markup, vocab_size = prepared.tokenizer, prepared.markup, prepared.spec.target.vocab_size
        assert tokenizer is not None
        grammars = Grammars(tokenizer, markup, vocab_size, prepared.stop_tokens)
        idle = (
            IdleSleep(options.sleep_idle_seconds, options.sleep_idle_level) if options.sleep_idle_seconds > 0 else None
        )
        with ThreadPoolExecutor(1) as meanwhile:
            if markup.calls:
                meanwhile.submit(grammars.prepare)  # result unused: if this fails, the first grammar retries it
            self.runner = Runner(with_disk_cache(prepared.spec, options), idle)
        images = ImagePlacer(prepared.spec.vision, options.allowed_media_domains)
        self.prompts = Prompts(tokenizer, prepared.writer, markup, self.runner.plan.max_model_len, vocab_size, images)
        self.max_output_tokens = prepared.defaults.max_new_tokens
        self.observers: list[Callable[[Step], None]] = []
        self._requests = Requests(self.prompts, grammars, prepared.defaults, prepared.stop_tokens, options.seed)

    def start(
        self, jobs: Sequence[Job], deliver: Deliver, deliver_progress: DeliverProgress = lambda _: None
    ) -> Callable[[], None]:
        """Starts the `n` replies of each job. If one cannot start, cancels the others and raises.

        The replies are indexed from 0 across all jobs, in order. Returns a function that cancels them all.
        """
        requests = [replace(each, cache_salt=scoped_salt(each.cache_salt)) for each in map(self._requests.of, jobs)]
        ids: list[int] = []

        def cancel() -> None:
            for request_id in ids:
                self.runner.cancel(request_id)

        try:
            for job, request in zip(jobs, requests, strict=True):
                lengths: list[int] = []
                for choice in range(job.sampling.n):
                    own = replace(request, seed=(request.seed + choice) % 2**64)
                    if choice and not job.scores_each_reply:
                        own = replace(own, prompt_logprobs=None)
                    listener = ReplyListener(
                        job,
                        len(ids),
                        self.prompts.tokenizer,
                        deliver=deliver,
                        deliver_progress=deliver_progress,
                        observers=self.observers,
                        scores_prompt=own.prompt_logprobs is not None,
                        finished_lengths=lengths,
                    )
                    ids.append(self.runner.submit(own, listener))
        except BaseException:
            cancel()
            raise
        return cancel
