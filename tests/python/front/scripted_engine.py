"""A fake engine that replays the tokens that a test gives it."""

import threading
from contextlib import closing, contextmanager
from itertools import cycle
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from unittest import mock

from ampflash import _native
from ampflash.generation.generator import Generator
from ampflash.options import EngineOptions


class ScriptedEngine(_native.Engine):
    def play(self, tokens, sizes=(1,), *, cached=0, error="", delay=0.0):
        self.script = SimpleNamespace(tokens=tokens, sizes=sizes, cached=cached, error=error, delay=delay)

    def __init__(self, spec):
        super().__init__(spec)
        self.events = SimpleQueue()

    def submit(self, request):
        self.request, script, events = request, self.script, []
        tokens, sizes = script.tokens[: request.max_tokens], cycle(script.sizes)
        common = {"request_id": request.id, "cached_tokens": script.cached, "error": script.error, "finish": None}
        common |= {"internal": False, "prefill_seconds": 0.0}
        while tokens:
            size = next(sizes)
            block, tokens = [SimpleNamespace(id=token, logprob=0.0, top=[]) for token in tokens[:size]], tokens[size:]
            events.append(SimpleNamespace(tokens=block, drafted=size - 1, accepted=len(block) - 1, **common))
        if script.error:
            events.append(SimpleNamespace(tokens=[], drafted=0, accepted=0, **common | {"finish": "error"}))
        else:
            events[-1].finish = "stop" if len(script.tokens) <= request.max_tokens else "length"
        threading.Timer(script.delay, self.events.put, [events]).start()

    def drain(self, timeout_seconds):
        try:
            return self.events.get(timeout=timeout_seconds)
        except Empty:
            return []


@contextmanager
def scripted_generator(**options):
    """Yields a Generator with these engine options, and the ScriptedEngine under it."""
    with mock.patch.object(_native, "Engine", ScriptedEngine):
        generator = Generator(EngineOptions(**options))
    with closing(generator.runner) as runner:
        yield generator, runner._engine
