"""What the engine's start-up trials read, where their findings are kept, and what is said of them."""

import hashlib
import json
import logging
import os
import random
from dataclasses import replace
from pathlib import Path

from ampflash import _native
from ampflash.chat.template import ChatTemplate
from ampflash.chat.tokenizer import Tokenizer
from ampflash.checkpoints.files import user_path
from ampflash.engine.specs import EngineSpec

logger = logging.getLogger(__name__)

_TEXT_TOKENS = 512
_QUESTION = "Why does a long answer from a language model take so long? Explain it, and show some Python."
_ANSWER = """\
A language model writes one token at a time, and for each token it reads every one of its weights. On a graphics card \
that reading takes far longer than the arithmetic, so the speed of the memory sets the speed of the answer. A model of \
fifteen gigabytes, on a card that reads nine hundred gigabytes a second, cannot write more than sixty tokens a second, \
however clever the program is.

There are two ways around this. The first is to store the weights in fewer bits, so that there is less to read. The \
second is to guess several tokens ahead with a much smaller model, and then let the large one check all the guesses in \
a single pass. Checking ten tokens costs hardly more than writing one, because the weights are read only once. \
Whenever a guess is wrong, the rest are thrown away, and so the text is the same as it would have been.

Here is a small simulation:

```python
import random
from dataclasses import dataclass


@dataclass
class Result:
    tokens: int = 0
    passes: int = 0

    @property
    def speedup(self) -> float:
        return self.tokens / max(1, self.passes)


def simulate(length: int, depth: int, accuracy: float) -> Result:
    result = Result()
    while result.tokens < length:
        accepted = 0
        while accepted < depth and random.random() < accuracy:
            accepted += 1
        result.tokens += accepted + 1
        result.passes += 1
    return result


for accuracy in (0.5, 0.7, 0.9):
    print(f"{accuracy:.0%} right: {simulate(10_000, 8, accuracy).speedup:.1f} tokens a pass")
```

The gain grows quickly with the accuracy of the guesses. That is why code, which is full of names that have appeared \
before, comes out faster than a story, where almost any word might follow. It also explains why a higher temperature \
slows things down: the more often the model picks a surprising word, the more often the guesses after it are wasted.
"""


def with_trial_text(spec: EngineSpec, tokenizer: Tokenizer | None, template: ChatTemplate | None) -> EngineSpec:
    """A chat model is judged on a reply, since nobody samples what it makes of other text."""
    if "auto" not in (spec.trials.rounds, spec.trials.prefill):
        return spec
    if tokenizer is None:
        text = random.Random(0).choices(range(spec.target.vocab_size), k=_TEXT_TOKENS)
    else:
        question = template.render([{"role": "user", "content": _QUESTION}]) if template else _QUESTION + "\n\n"
        text = tokenizer.encode(question + _ANSWER)
    return replace(spec, trials=replace(spec.trials, text=tuple(text)))


def start_engine(spec: EngineSpec) -> _native.Engine:
    """Repeats no trial that these cards have run on these weights before."""
    path = _findings_path(spec)
    try:
        known = {str(name): float(value) for name, value in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        known = {}
    engine = _native.Engine(replace(spec, trials=replace(spec.trials, known=known)))
    if engine.findings.keys() != known.keys():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(engine.findings, indent=1))
        except OSError as error:
            logger.info("The start-up trials will run again next time, as their findings cannot be kept: %s", error)
    _log_choices(spec, engine)
    return engine


def _findings_path(spec: EngineSpec) -> Path:
    paths = {_native.__file__, *(tensor.path for tensor in spec.target.checkpoint.tensors or ())}
    files = {path: Path(path).stat() for path in sorted(paths)}
    setting = (
        [(path, status.st_size, status.st_mtime_ns) for path, status in files.items()],
        [_native.cards()[card].name if card >= 0 else os.cpu_count() for card in spec.devices],
        replace(spec.target, checkpoint=replace(spec.target.checkpoint, tensors=None), max_positions=0),
        (spec.cache_precision, spec.max_num_batched_tokens, spec.threads, spec.trials.text),
    )
    root = user_path(os.environ.get("AMPFLASH_CACHE_ROOT") or "~/.cache/ampflash")
    return root / "trials" / f"{hashlib.sha256(repr(setting).encode()).hexdigest()[:32]}.json"


def _log_choices(spec: EngineSpec, engine: _native.Engine) -> None:
    passes = (
        ("rounds", spec.trials.rounds, "--decode-arithmetic"),
        ("prefill", spec.trials.prefill, "--prefill-arithmetic"),
    )
    for (name, asked, flag), shortcuts in zip(passes, engine.shortcuts, strict=True):
        if asked == "auto":
            divergences = {key: value for key, value in engine.findings.items() if key.startswith(f"{name}: KL")}
            tried = "; ".join(f"{key.partition(': ')[2]}: {value:.4f}" for key, value in divergences.items())
            logger.info("The trials for %s found %s.", name, tried or "nothing faster than bf16")
        if shortcuts:
            logger.info("Using %s for %s; %s bf16 turns that off.", shortcuts, name, flag)
    if engine.sums_through_host:
        logger.info("The cards add small messages through host memory; --disable-custom-all-reduce leaves it to NCCL.")
