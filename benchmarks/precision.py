"""Measures what each lossy option costs, on a model's real weights.

    python benchmarks/precision.py HuggingFaceTB/SmolLM2-135M-Instruct
    python benchmarks/precision.py tests/miniature/target-autoround --drafter tests/miniature/drafter-zlab

With everything as stored, the model answers a few chat questions greedily. Each option is then led along those
replies, and compared at every token by KL(stored || option). The engine reports 20 logprobs a token, so the KL is
taken over the tokens that both runs report, plus the remainder as one outcome: a lower bound on the full KL.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from ampflash import _native
from ampflash.engine.options import EngineOptions
from ampflash.engine.resolve import resolve
from ampflash.engine.specs import Request
from ampflash.errors import Error

QUESTIONS = (
    "Continue this Python code:\ndef read_config(path):\n    with open(path) as file:",
    "Explain why the sky is blue.",
    "Count from 17 to 60.",
    "Continue this Python code:\nclass Queue:\n    def __init__(self, limit):",
    "Repeat this text: The quiet teacher passes the old castle in winter, and the lazy river leaves the forest.",
    "Write a short story about a lighthouse keeper.",
    "Give me a JSON object with name Alice, age 31 and city Oslo.",
    "What are the differences between TCP and UDP?",
)
STORED: dict[str, Any] = dict.fromkeys(("embedding_precision", "drafter_precision", "drafter_head_precision"), "stored")
STORED |= dict.fromkeys(("prefill_arithmetic", "decode_arithmetic"), "bf16")
TARGET_OPTIONS = (
    {"embedding_precision": "int8"},
    {"kv_cache_dtype": "int8_per_token_head"},
    {"kv_cache_dtype": "fp8"},
    {"prefill_arithmetic": "int8"},
    {"prefill_arithmetic": "fp16", "decode_arithmetic": "fp16"},
)
DRAFTER_OPTIONS: tuple[dict[str, str], ...] = (
    {},
    {"drafter_precision": "int4"},
    {"drafter_head_precision": "int4"},
    {"drafter_precision": "int4", "drafter_head_precision": "int4"},
)
_request_ids = count()


@contextmanager
def started(options: EngineOptions, changes: dict[str, Any]) -> Iterator[_native.Engine]:
    with closing(_native.Engine(resolve(replace(options, **STORED | changes)).spec)) as engine:
        yield engine


def events(engine: _native.Engine, request: Request) -> Iterator[_native.Event]:
    """Leaving the loop cancels the request."""
    request = replace(request, id=next(_request_ids))
    engine.submit(request)
    try:
        while True:
            for event in engine.drain(1.0):
                if event.request_id == request.id:
                    yield event
                    if event.finish:
                        return
    finally:
        engine.cancel(request.id)


def tokens(engine: _native.Engine, request: Request) -> Iterator[_native.Token]:
    return (token for event in events(engine, request) for token in event.tokens)


def led_along(engine: _native.Engine, request: Request, reply: Sequence[int]) -> list[_native.Token]:
    """The engine's choice at each place of `reply`. Where it strays, it starts again from the reply so far."""
    found: list[_native.Token] = []
    while (done := len(found)) < len(reply):
        rest = replace(request, prompt=(*request.prompt, *reply[:done]), max_tokens=len(reply) - done)
        for token in tokens(engine, rest):
            found.append(token)
            if token.id != reply[len(found) - 1]:
                break
    return found


def divergence(stored: _native.Token, other: _native.Token) -> float:
    others = dict(other.top)
    pairs = [(math.exp(logprob), math.exp(others[token])) for token, logprob in stored.top if token in others]
    # Logprobs are float32, so a remainder below their resolution is noise.
    p_rest, q_rest = (max(1 - sum(pair[side] for pair in pairs), 1e-6) for side in (0, 1))
    return sum(p * math.log(p / q) for p, q in [*pairs, (p_rest, q_rest)])


def flags(changes: dict[str, Any]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items()) or "as stored"


def report_divergences(options: EngineOptions, requests: Sequence[Request]) -> None:
    with started(options, {}) as engine:
        replies = [list(tokens(engine, request)) for request in requests]
    print(f"KL(stored || option) in nats over {sum(map(len, replies))} tokens, on the top 20 and the remainder")
    print(f"{'':56}{'mean':>10}{'largest':>10}{'same top token':>16}")
    for changes in TARGET_OPTIONS:
        with started(options, changes) as engine:
            pairs = [
                pair
                for request, reply in zip(requests, replies, strict=True)
                for pair in zip(reply, led_along(engine, request, [token.id for token in reply]), strict=True)
            ]
        values = [divergence(*pair) for pair in pairs]
        same = sum(stored.id == other.id for stored, other in pairs) / len(pairs)
        print(f"{flags(changes):56}{sum(values) / len(values):10.5f}{max(values):10.4f}{same:16.1%}", flush=True)


def report_acceptance(options: EngineOptions, requests: Sequence[Request]) -> None:
    print(f"\n{'The drafter':56}{'rounds':>10}{'tokens a round':>16}")
    for changes in DRAFTER_OPTIONS:
        with started(options, changes) as engine:
            rounds = [len(event.tokens) for request in requests for event in events(engine, request) if event.drafted]
        print(f"{flags(changes):56}{len(rounds):10}{sum(rounds) / max(len(rounds), 1):16.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--drafter", help="also measure this DFlash drafter's acceptance")
    parser.add_argument("--tokens", type=int, default=128, help="the most in each reply (default 128)")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1)
    given = parser.parse_args()
    try:
        options = EngineOptions(
            model=given.model, device=given.device, tensor_parallel_size=given.tensor_parallel_size, max_num_seqs=2
        )
        model = resolve(options, need_tokenizer=True)
        if model.tokenizer is None or model.template is None:
            parser.error(f"{given.model} has no chat template")
        texts = (model.template.render([{"role": "user", "content": question}]) for question in QUESTIONS)
        prompts = [tuple(model.tokenizer.encode(text)) for text in texts]
        options = replace(options, enable_prefix_caching=False, max_model_len=max(map(len, prompts)) + given.tokens)
        requests = [
            Request(id=0, prompt=prompt, max_tokens=given.tokens, stop_tokens=model.stop_tokens, top_logprobs=20)
            for prompt in prompts
        ]
        report_divergences(options, requests)
        if given.drafter:
            chains = {"model": given.drafter, "num_speculative_tokens": 31}
            report_acceptance(replace(options, speculative_config=chains), requests)
    except (Error, _native.Error) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
