"""Test prompts for finding, at start-up, which embedding scale a DFlash drafter was trained with."""

import logging
from dataclasses import replace

from ampflash.chat.markup import PromptWriter
from ampflash.chat.tokenizer import Tokenizer
from ampflash.specs import DFlashSpec
from ampflash.startup.prompting import as_prompt

logger = logging.getLogger(__name__)

# Any chat model's answers to these are easy to predict. So even in a short reply, the drafter gets clearly more tokens
# accepted with the right embedding scale than with a wrong one.
_QUESTIONS = (
    "Count from 17 to 60.",
    "Repeat this text: The quiet teacher passes the old castle in winter, and the lazy river leaves the forest at "
    "night before the rain returns to the bright tower on the hill.",
    "Give me a JSON object with name Alice, age 31 and city Oslo.",
    "Continue this Python code:\n    def __init__(self, name, value):\n        self.name = name",
)


def with_probe(
    drafter: DFlashSpec, tokenizer: Tokenizer | None, writer: PromptWriter | None, stop_tokens: tuple[int, ...]
) -> DFlashSpec:
    """Adds the prompts on which the engine compares the drafter's candidate embedding scales."""
    if drafter.checkpoint.tensors is None or tokenizer is None or writer is None:
        logger.info(
            "The drafter's embedding scale is taken to be %g: a probe needs real weights and a chat template.",
            drafter.embedding_scales[0],
        )
        return replace(drafter, embedding_scales=drafter.embedding_scales[:1])
    prompts = (as_prompt(question, writer, enable_thinking=False) for question in _QUESTIONS)
    return replace(
        drafter,
        probe_prompts=tuple(tuple(tokenizer.encode(prompt)) for prompt in prompts),
        probe_stop_tokens=stop_tokens,
    )
