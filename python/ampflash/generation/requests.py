"""Converts a Job to the C++ engine's Request, applying the model's default settings and compiling any grammar."""

import random
from collections.abc import Sequence

from ampflash.checkpoints.generation import GenerationDefaults
from ampflash.errors import RequestError
from ampflash.generation.grammars import Grammars
from ampflash.generation.job import Job
from ampflash.generation.params import DIRECT_FIELDS, STRONGEST_BIAS
from ampflash.generation.prompts import Prompts
from ampflash.specs import Request


class Requests:
    def __init__(
        self,
        prompts: Prompts,
        grammars: Grammars,
        defaults: GenerationDefaults,
        stop_tokens: Sequence[int],
        seed: int | None,
    ) -> None:
        self._prompts = prompts
        self._defaults = defaults
        self._stop_tokens = stop_tokens
        self._suppressed = {
            token: -STRONGEST_BIAS for token in defaults.suppress_tokens if 0 <= token < prompts.vocab_size
        }
        self._grammars = grammars
        self._seeds = random.Random(seed)

    def of(self, job: Job) -> Request:
        sampling, defaults = job.sampling, self._defaults
        self._prompts.check_token_ids(sampling.stop_token_ids, "stop_token_ids")
        allowed = set(sampling.allowed_token_ids or ())
        self._prompts.check_token_ids(sorted(allowed), "allowed_token_ids")
        self._prompts.check_token_ids(list(sampling.logit_bias), "logit_bias")
        # ignore_eos is disregarded when a grammar governs the whole answer. Once that answer is complete, the grammar
        # allows only a stop token, so the reply could not go on.
        endless = sampling.ignore_eos and (job.constraint is None or job.constraint.each_call)
        stop_tokens = {*sampling.stop_token_ids, *(() if endless else self._stop_tokens)}
        room = self._prompts.context - len(job.prompt)
        asked = room if sampling.max_tokens is None else max(sampling.max_tokens, 1)  # the engine refuses 0
        max_tokens = min(room, asked, defaults.max_new_tokens or room)
        if sampling.min_tokens > max_tokens:
            raise RequestError(
                f"`min_tokens` is {sampling.min_tokens}, but the reply is limited to {max_tokens} tokens.", "min_tokens"
            )
        if sampling.min_tokens and allowed and allowed <= stop_tokens:
            raise RequestError("`min_tokens` cannot be reached: every allowed token is a stop token.", "min_tokens")
        top_k = defaults.top_k if sampling.top_k is None else sampling.top_k
        max_drafts = Request.max_drafts if sampling.max_drafts is None else sampling.max_drafts
        return Request(
            id=0,
            prompt=job.prompt,
            images=job.images,
            max_tokens=max_tokens,
            min_tokens=sampling.min_tokens,
            stop_tokens=tuple(sorted(stop_tokens)),
            allowed_tokens=tuple(sorted(allowed)) or None,
            temperature=defaults.temperature if sampling.temperature is None else sampling.temperature,
            top_k=top_k if 0 < top_k < self._prompts.vocab_size else 0,
            top_p=defaults.top_p if sampling.top_p is None else sampling.top_p,
            min_p=defaults.min_p if sampling.min_p is None else sampling.min_p,
            seed=self._seeds.getrandbits(64) if sampling.seed is None or sampling.seed == -1 else sampling.seed,
            # Ask for at least 1 if logprobs are wanted. With 0, the engine may compute all but the highest logits at a
            # lower precision, which would skew the softmax.
            top_logprobs=0 if sampling.logprobs is None else max(sampling.logprobs, 1),
            prompt_logprobs=sampling.prompt_logprobs,
            logit_bias=tuple(
                (token, min(max(bias, -STRONGEST_BIAS), STRONGEST_BIAS))
                for token, bias in (self._suppressed | sampling.logit_bias).items()
            ),
            repetition_penalty=sampling.repetition_penalty or defaults.repetition_penalty,
            grammar=self._grammars.of(job, max_tokens),
            max_drafts=min(max_drafts, Request.max_drafts),
            cache_salt=sampling.cache_salt,
            reports_progress=job.reports_progress,
            resume_points=job.resume_points,
            **{
                name: getattr(sampling if name in sampling.model_fields_set else defaults, name)
                for name in DIRECT_FIELDS
            },
        )
