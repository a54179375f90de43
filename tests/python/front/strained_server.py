"""Runs `ampflash` for load tests, with a limit of 160 open files and a fake engine that takes no time.

A request whose `user` field or regex is "hold" never finishes being prepared. Special values of `presence_penalty`
inject faults.
"""

import resource
import sys
import threading
import time
from types import SimpleNamespace

from ampflash import _native, cli
from ampflash.api import admission, spool
from ampflash.generation.grammars import Grammars

SILENCE, BAD_LOGITS, CRASH = 0.1, 0.2, 0.3
FILES = 160
MOST_UNSENT_BYTES = 32 * 2**20


class FreeEngine(_native.Engine):
    """A fake engine that instantly gives each request 8 tokens a round. A reply's n-th token has the logprob -n."""

    def __init__(self, spec):
        super().__init__(spec)
        self.running = {}

    def submit(self, request):
        self.running[request.id] = (request, iter(range(request.max_tokens)))

    def cancel(self, request_id):
        self.running.pop(request_id, None)

    def drain(self, timeout_seconds):
        active = [entry for entry in self.running.copy().values() if entry[0].presence_penalty != SILENCE]
        time.sleep(0 if active else 0.005)
        return [self.event(*entry) for entry in active]

    def event(self, request, numbers):
        if request.presence_penalty == CRASH:
            raise MemoryError("no room for events")
        top = [(300 + rank, -0.5 - rank) for rank in range(request.top_logprobs)]
        tokens = [SimpleNamespace(id=400, logprob=-n, top=top) for _, n in zip(range(8), numbers, strict=False)]
        bad = request.presence_penalty == BAD_LOGITS
        finish = "error" if bad else "length" if -tokens[-1].logprob == request.max_tokens - 1 else None
        if finish:
            self.cancel(request.id)
        counts = {"drafted": 0, "accepted": 0, "cached_tokens": 0, "prefill_seconds": 0.0}
        ending = {"finish": finish, "error": "the logits are not finite", "internal": bad}
        return SimpleNamespace(request_id=request.id, tokens=tokens, **counts, **ending)


def holding(function, is_held):
    def held(*arguments):
        if is_held(*arguments):
            print("Holding a request", flush=True)
            threading.Event().wait()
        return function(*arguments)

    return held


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, FILES))
    _native.Engine = FreeEngine
    spool.MAX_UNSENT_BYTES = MOST_UNSENT_BYTES
    admission.served_name = holding(admission.served_name, lambda body, _: body.get("user") == "hold")
    Grammars.of = holding(Grammars.of, lambda _, job, __: job.constraint and "hold" in job.constraint.lark)
    sys.exit(cli.main())
