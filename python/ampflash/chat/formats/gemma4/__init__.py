"""Gemma-4's chat format."""

import hashlib
import logging
import re

from ampflash.chat.arguments import JsonArguments
from ampflash.chat.formats.gemma4 import grammar, tokens
from ampflash.chat.formats.gemma4.prompt import PromptBuilder
from ampflash.chat.markup import CallMarkup, ChatFormat, Markup, ReasoningMarkup
from ampflash.chat.tokenizer import Tokenizer
from ampflash.checkpoints.source import TemplateFile
from ampflash.schema import Json
from ampflash.specs import DecoderSpec

logger = logging.getLogger(__name__)

# The `_fingerprint` of each chat template that Google has published, with its date. The value is True if, with thinking
# off, that template ends the prompt with an empty thought block.
_PUBLISHED = {
    "625b002dce4b14f237cfc6db4a39ed68": True,  # 2026-04-02
    "ddb09672611e6564b37efe11f15dbc23": True,  # 2026-04-10
    "f5511eedea72cb9ef250187dac19ac53": True,  # 2026-04-28
    "45034db802e818df9d0771baac26f497": True,  # 2026-07-09
    "958d432813ff1bb58ba20f12d76b7fe5": False,  # 2026-04-28, E2B and E4B
    "ce6b0ea88eef7e2093e69a1b935892b3": False,  # 2026-07-09, E2B and E4B
}


def _own_writer(
    template: TemplateFile | None, decoder: DecoderSpec, tokenizer: Tokenizer, defaults: Json
) -> PromptBuilder | None:
    """Returns the built-in prompt builder if the model has one of Google's published templates, or no template.

    Returns None for a custom template, which is then used as it is, since its author may want different prompts.
    """
    if decoder.family != "gemma4":
        return None
    larger_model = _PUBLISHED.get(_fingerprint(template.text)) if template else not decoder.layer_input_size
    if larger_model is None or tokenizer.token_id(tokens.TURN) is None:
        if template:
            logger.info("Prompts come from %s, as it is not one of Gemma-4's published templates.", template.source)
        return None
    reason = f"{template.source} is a published template" if template else "the model has no chat template"
    logger.info("Prompts come from ampflash's own Gemma-4 prompt builder, as %s.", reason)
    return PromptBuilder(defaults, skips_thought=larger_model)


def _fingerprint(template: str) -> str:
    """A hash of the template that ignores comments and white space, as editors and converters change those."""
    words = re.sub(r"(?s)\{#.*?#\}", "", template).split()
    return hashlib.sha256(" ".join(words).encode(errors="replace")).hexdigest()[:32]


def _call_without_arguments(body: str) -> tuple[str, str] | None:
    call = re.fullmatch(r"call:([\w.:/-]+)(\(\))?", body.strip())
    return (call[1], "}") if call else None


REASONING = ReasoningMarkup(tokens.CHANNEL, tokens.END_CHANNEL, label=tokens.THOUGHT, switch=tokens.THINK)
CALLS = CallMarkup(
    tokens.CALL,
    tokens.END_CALL,
    head=re.compile(rf"\s*(?:call\s*:\s*|:?(?=[\w./-]+\s*\{{))({grammar.NAME})\s*\{{"),
    arguments=lambda _, functions: JsonArguments(re.compile(r"[\s})\]]*"), functions.values()),
    recover=_call_without_arguments,
    forced_grammar=grammar.forced_grammar,
    free_grammar=grammar.free_grammar,
    quote=tokens.QUOTE,
    loop_is_one_turn=True,
    names_results=True,
)
FORMAT = ChatFormat(
    template_signature=re.compile(re.escape(tokens.TURN)),
    families=("gemma4",),
    markup=Markup(REASONING, CALLS),
    own_writer=_own_writer,
)
