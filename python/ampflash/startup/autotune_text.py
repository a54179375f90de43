"""The calibration text on which autotuning compares lower-precision matmuls with bf16."""

QUESTION = "Why does a long answer from a language model take so long? Explain it, and show some Python."
ANSWER = """\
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
