"""Start-up's second stage: adds the tokenizer, the chat format, the sampling defaults and the weights' files."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from ampflash import _native
from ampflash.chat.formats import choose_markup, choose_writer
from ampflash.chat.markup import Markup, PromptWriter
from ampflash.chat.template import find_template
from ampflash.chat.tokenizer import Tokenizer
from ampflash.checkpoints.families import FAMILIES
from ampflash.checkpoints.files import exists, user_path
from ampflash.checkpoints.generation import GenerationDefaults, read_defaults, read_stop_tokens
from ampflash.checkpoints.gguf.model import GgufModel
from ampflash.checkpoints.locate import open_model
from ampflash.checkpoints.source import ModelSource
from ampflash.errors import StartupError
from ampflash.options import EngineOptions
from ampflash.specs import EngineSpec, TargetSpec
from ampflash.startup.autotune import with_autotune_prompts
from ampflash.startup.configure import ConfiguredModel, configure_here
from ampflash.startup.devices import CPU
from ampflash.startup.drafter_advice import advise_on_drafter
from ampflash.startup.probe import with_probe
from ampflash.startup.prompting import as_prompt
from ampflash.startup.short_context import needs_smaller_cache, with_useful_context

logger = logging.getLogger(__name__)

# The end of the --chat-template path in vLLM's documented command for Gemma-4. That file ships only with vLLM.
_VLLM_GEMMA_TEMPLATE = ("examples", "tool_chat_template_gemma4.jinja")


@dataclass(frozen=True)
class PreparedModel:
    spec: EngineSpec
    tokenizer: Tokenizer | None
    writer: PromptWriter | None
    markup: Markup
    defaults: GenerationDefaults
    stop_tokens: tuple[int, ...]

    def prompt(self, question: str) -> tuple[int, ...]:
        if self.tokenizer is None:
            raise StartupError(f"{self.spec.target.checkpoint.source} has no tokenizer. Name one with --tokenizer.")
        return tuple(self.tokenizer.encode(as_prompt(question, self.writer)))


def prepare(options: EngineOptions, *, need_tokenizer: bool = False) -> PreparedModel:
    configured = configure_here(options)
    with ThreadPoolExecutor(1) as meanwhile:
        # Creating a card's CUDA context is slow, so `free_bytes` creates it now, while the tokenizer is built. If that
        # fails, starting the engine reports the error.
        for card in set(configured.spec.devices) - {CPU}:
            meanwhile.submit(_native.free_bytes, card)
        seems_short = meanwhile.submit(needs_smaller_cache, configured.spec, options)
        model = prepare_without_weights(configured, options, need_tokenizer=need_tokenizer)
    spec = model.spec if options.load_format == "dummy" else replace(configured, spec=model.spec).with_weights()
    # `seems_short` says that too little context fits in memory, going by an estimate of the weights' sizes.
    # `with_useful_context` checks again with the real tensors, and switches to an int8 KV cache if that helps.
    if seems_short.result():
        spec = with_useful_context(spec, options)
    if spec.drafter and spec.drafter.needs_probe:
        spec = replace(spec, drafter=with_probe(spec.drafter, model.tokenizer, model.writer, model.stop_tokens))
    if spec.drafter and model.tokenizer:
        spec = replace(spec, token_texts=tuple(model.tokenizer.texts(spec.target.vocab_size)))
    return replace(model, spec=spec)


def prepare_without_weights(
    configured: ConfiguredModel, options: EngineOptions, *, need_tokenizer: bool
) -> PreparedModel:
    """Loads the tokenizer, chat format and sampling defaults.

    `ampflash plan` stops after this function. So put here any check of the options that needs no weights, and `plan`
    will make it too.
    """
    source, target = configured.source, configured.spec.target
    advise_on_drafter(configured)
    defaults = read_defaults(source, options.generation_config, options.override_generation_config)
    tokenizer, writer, markup = _load_chat(source, target, options, need_tokenizer)
    stop_tokens = _stop_tokens(configured, options, tokenizer)
    spec = with_autotune_prompts(configured.spec, tokenizer, writer, stop_tokens)
    return PreparedModel(spec, tokenizer, writer, markup, defaults, stop_tokens)


def _load_chat(
    source: ModelSource, target: TargetSpec, options: EngineOptions, required: bool
) -> tuple[Tokenizer | None, PromptWriter | None, Markup]:
    if options.tokenizer is not None:
        source = open_model(options.tokenizer, download_dir=options.download_dir)
    if not (required or source.has_tokenizer()):
        return None, None, Markup()
    tokenizer = Tokenizer(source, needs_bos=FAMILIES[target.decoder.family].needs_bos)
    template = find_template(source, _template_override(options.chat_template, target))
    markup = choose_markup(template, target.decoder, tokenizer, options.reasoning_parser, options.tool_call_parser)
    writer = choose_writer(template, target.decoder, tokenizer, options.default_chat_template_kwargs)
    if writer is None and isinstance(source, GgufModel):
        logger.warning(
            "%s has no chat template, so chats will be refused. Name the original model with --tokenizer, which "
            "downloads no weights, or a template with --chat-template.",
            source.name,
        )
    return tokenizer, writer, markup


def _template_override(given: str | None, target: TargetSpec) -> str | None:
    """Returns the --chat-template to use.

    The path of vLLM's bundled Gemma template is ignored if no such file exists, so that commands copied from vLLM work.
    """
    if given is None or target.decoder.family != "gemma4":
        return given
    path = user_path(given)
    if path.parts[-2:] != _VLLM_GEMMA_TEMPLATE or exists(path):
        return given
    logger.info("--chat-template is left out: %s is part of vLLM and is not here, and Gemma-4 needs none.", given)
    return None


def _stop_tokens(configured: ConfiguredModel, options: EngineOptions, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    target = configured.spec.target
    settings = (options.generation_config, options.override_generation_config)
    tokens = read_stop_tokens(configured.source, configured.config, *settings, target.vocab_size)
    if tokenizer is not None:
        ends = (tokenizer.eos, *map(tokenizer.token_id, FAMILIES[target.decoder.family].end_tokens))
        tokens |= {token for token in ends if token is not None}
    return tuple(sorted(token for token in tokens if 0 <= token < target.vocab_size))
