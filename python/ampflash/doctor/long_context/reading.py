"""Runs one section (a stage) of the long text through an engine, and compares the result with a reference run's."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean

from ampflash.doctor.comparison import TOP_LOGPROBS, Choice, choices_in, divergence, led_along
from ampflash.doctor.long_context.document import Document, Question, Stage
from ampflash.engine.replies import events_of, tokens_in
from ampflash.engine.runner import Runner
from ampflash.specs import Request
from ampflash.startup.prepare import PreparedModel

_ANSWER_TOKENS = 12


class TopLogprobs:
    """The top logprobs at each position, in flat arrays. As Python objects, a long text's could take 500 MB."""

    def __init__(self) -> None:
        self._tokens, self._logprobs = array("i"), array("f")

    def append(self, top: list[tuple[int, float]]) -> None:
        self._tokens.extend(token for token, _ in top)
        self._logprobs.extend(logprob for _, logprob in top)

    def __iter__(self) -> Iterator[Choice]:
        for first in range(0, len(self._tokens), TOP_LOGPROBS):
            span = slice(first, first + TOP_LOGPROBS)
            yield Choice(self._tokens[first], dict(zip(self._tokens[span], self._logprobs[span], strict=True)))


@dataclass
class Reading:
    """One engine's results for one stage. Each KL divergence is a mean over tokens, and is 0 in the reference run."""

    perplexity: float = math.nan
    recalled: int = 0
    text_divergence: float = 0.0
    same_tokens: float = 1.0  # the share of the text's positions whose likeliest token is the reference's
    reply_divergence: float = 0.0
    # Filled only in the reference run, for later runs to compare with.
    top: TopLogprobs = field(default_factory=TopLogprobs)
    reply: list[Choice] = field(default_factory=list)


@dataclass(frozen=True)
class Reader:
    runner: Runner
    model: PreparedModel
    document: Document
    reply_tokens: int

    def read(self, stage: Stage, reference: Reading | None, reading: Reading) -> Iterator[int]:
        """Fills in `reading`. To report progress, yields the token position reached after each prefill chunk.

        Call it on the stages in order, so that each stage reuses the KV cache of the one before.
        """
        yield from self._score_text(stage, reference, reading)
        reading.recalled = sum(self._recalls(stage, question) for question in stage.questions)
        # Scoring the text tests only prefill, so also generate a reply. It is sampled, since a greedy reply may loop.
        asked = self._request(stage, self.document.summary_request, self.reply_tokens)
        asked = replace(asked, temperature=1.0, top_k=64, top_logprobs=TOP_LOGPROBS)
        if reference is None:
            reading.reply = choices_in(list(events_of(self.runner, asked)))
        else:
            followed = led_along(self.runner, asked, reference.reply)
            reading.reply_divergence = fmean(map(divergence, reference.reply, followed))

    def _score_text(self, stage: Stage, reference: Reading | None, reading: Reading) -> Iterator[int]:
        request = replace(self._request(stage, (), 1), prompt_logprobs=TOP_LOGPROBS, first_scored=stage.start)
        wanted = iter(reference.top if reference else ())
        position, count, loss, divergences, changed = stage.start, 0, 0.0, 0.0, 0
        for event in events_of(self.runner, request):
            tokens = event.prompt_logprobs
            for token in (each for at, each in enumerate(tokens, position) if at not in self.document.unscored):
                count, loss, top = count + 1, loss - token.logprob, token.top
                if reference is None:
                    reading.top.append(top)
                    continue
                theirs, ours = next(wanted), Choice(top[0][0], dict(top))
                divergences += divergence(theirs, ours)
                changed += theirs.token != ours.token
            position += len(tokens)
            yield position
        reading.perplexity = math.exp(loss / count)
        reading.text_divergence, reading.same_tokens = divergences / count, 1 - changed / count

    def _recalls(self, stage: Stage, question: Question) -> bool:
        assert self.model.tokenizer is not None
        tokens = tokens_in(events_of(self.runner, self._request(stage, question.tokens, _ANSWER_TOKENS)))
        return question.answer in self.model.tokenizer.decode([token.id for token in tokens]).replace(",", "")

    def _request(self, stage: Stage, question: tuple[int, ...], max_tokens: int) -> Request:
        return Request(
            id=0,
            prompt=self.document.tokens[: stage.end] + question,
            max_tokens=max_tokens,
            stop_tokens=self.model.stop_tokens,
            resume_points=(stage.end,),
        )
