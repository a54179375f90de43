"""Drives the C++ engine directly, with token ids."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ampflash import _native
from ampflash.options import EngineOptions
from ampflash.specs import Request
from ampflash.startup.prepare import prepare

MINIATURE_STOPS = (1, 106, 50)


def spec_of(model, device, *, ranks=1, drafter=None, **options):
    """An EngineSpec for tests. A `drafter` that is given as a folder drafts chains of its full depth.

    max_num_seqs is low so that several test processes can share a card. Prefix caching is off because it changes
    rounding.
    """
    if drafter is not None and not isinstance(drafter, dict):
        drafter = {"model": str(drafter), "num_speculative_tokens": 31}
    options = EngineOptions(
        model=str(model),
        device=device,
        devices=[0] * ranks if device == "cuda" else None,
        tensor_parallel_size=ranks,
        speculative_config=drafter,
        **{"max_num_seqs": 32, "enable_prefix_caching": False} | options,
    )
    return prepare(options).spec


@contextmanager
def running(spec):
    engine = _native.Engine(spec)
    try:
        yield engine
    finally:
        engine.close()


def started(model, device, **options):
    return running(spec_of(model, device, **options))


def request(prompt, max_tokens, **settings):
    return Request(id=0, prompt=tuple(prompt), max_tokens=max_tokens, **settings)


@dataclass
class Reply:
    events: list = field(default_factory=list)

    @property
    def tokens(self):
        return [token for event in self.events for token in event.tokens]

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def exact(self):
        """The tokens and their logprobs, for checking that two replies are bit-identical."""
        return [(token.id, token.logprob) for token in self.tokens]

    @property
    def outcome(self):
        """`exact`, with the cached tokens and any traced drafts, for checking that a reused prefix changed nothing."""
        return self.events[0].cached_tokens, self.exact, [draft.top for event in self.events for draft in event.drafts]

    @property
    def prompt_logprobs(self):
        return [token for event in self.events for token in event.prompt_logprobs]

    @property
    def rounds(self):
        return self.events[1:]

    @property
    def accepted(self):
        return [event.accepted for event in self.rounds]

    @property
    def finish(self):
        return self.events[-1].finish if self.events else None


def generate_together(engine, requests):
    replies = [Reply() for _ in requests]
    for index, each in enumerate(requests):
        engine.submit(replace(each, id=index))
    while not all(reply.finish for reply in replies):
        for event in engine.drain(1.0):
            replies[event.request_id].events.append(event)
    return replies


def generate(engine, prompt, max_tokens, **settings):
    return generate_together(engine, [request(prompt, max_tokens, **settings)])[0]


def one_by_one(engine, requests):
    return [generate_together(engine, [each])[0] for each in requests]
