"""From the user's options to everything that the engine and the front need. Cheap checks come before downloads."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

from ampflash.chat.template import ChatTemplate, load_template
from ampflash.chat.tokenizer import Tokenizer
from ampflash.checkpoints import dflash
from ampflash.checkpoints.files import merged, read_json
from ampflash.checkpoints.folder import ModelFolder, open_model
from ampflash.checkpoints.generation import GenerationDefaults, GenerationOverrides, read_stop_tokens
from ampflash.checkpoints.target import Outline, read_target, with_target_weights
from ampflash.engine.devices import choose_devices, nccl_library
from ampflash.engine.options import EngineOptions
from ampflash.engine.precision import with_precisions
from ampflash.engine.specs import DFlashSpec, EngineSpec, TargetSpec
from ampflash.engine.speculation import SpeculativeConfig, choose_drafter, parse_speculative_config, with_probe
from ampflash.errors import StartupError
from ampflash.schema import Json, parse

logger = logging.getLogger(__name__)

ATTENTION_BACKENDS = ("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "TREE_ATTN")


@dataclass(frozen=True)
class Resolved:
    spec: EngineSpec
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    defaults: GenerationDefaults
    stop_tokens: tuple[int, ...]


def resolve(options: EngineOptions, *, need_tokenizer: bool = False) -> Resolved:
    speculation = parse_speculative_config(options.speculative_config) if options.speculative_config else None
    _note_attention_backends(options.attention_backend, speculation.attention_backend if speculation else None)
    devices = choose_devices(options)
    folder, speculation = _open_target(options, speculation)
    config = merged(folder.config(), options.hf_overrides)
    target = _with_context_limit(read_target(folder, config), options.max_model_len)
    _note_number_formats(options, target, parse(Outline, config, folder.name).dtype)

    defaults = _generation_defaults(folder, options)
    tokenizer, template = _load_chat(folder, target, options, need_tokenizer)
    stop_tokens = _stop_tokens(folder, config, tokenizer, target.vocab_size)
    drafter = choose_drafter(speculation, target, options) if speculation else None
    if isinstance(drafter, DFlashSpec):
        drafter = with_probe(drafter, tokenizer, template, stop_tokens)
    spec = EngineSpec(
        target=target if options.load_format == "dummy" else with_target_weights(target, folder),
        drafter=drafter,
        devices=devices,
        nccl_library=nccl_library(),
        max_model_len=options.max_model_len or 0,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens,
        memory_utilization=options.gpu_memory_utilization,
        memory_limit_bytes=options.gpu_memory_limit or 0,
        kv_cache_bytes=options.kv_cache_memory_bytes or 0,
        use_graphs=not options.enforce_eager,
    )
    return Resolved(with_precisions(spec, options), tokenizer, template, defaults, stop_tokens)


def _open_target(
    options: EngineOptions, speculation: SpeculativeConfig | None
) -> tuple[ModelFolder, SpeculativeConfig | None]:
    """A speculators drafter given as the model stands for its target with itself drafting."""
    folder = open_model(options.model, options.revision, options.download_dir)
    config = folder.config()
    if not dflash.is_drafter(folder, config):
        return folder, speculation
    dflash.refuse_other_drafters(folder, config)
    speculation = speculation or SpeculativeConfig()
    if speculation.model not in (None, options.model):
        raise StartupError(
            f"--model {folder.name} is a drafter, as is {speculation.model}. Pass the target as --model."
        )
    name = dflash.find_target(folder, config)
    logger.info("%s is a drafter; serving its target, %s, with it.", folder.name, name)
    try:
        target = open_model(name, download_dir=options.download_dir)
    except StartupError as error:
        raise StartupError(
            f"{folder.name} is a drafter for {name}. {error} Or pass the target as --model, and the drafter in "
            "--speculative-config."
        ) from None
    return target, speculation.model_copy(update={"model": options.model, "revision": options.revision})


def _note_attention_backends(*names: str | None) -> None:
    asked = dict.fromkeys(name.upper() for name in names if name and name.lower() != "auto")
    if unknown := [name for name in asked if name not in ATTENTION_BACKENDS]:
        raise StartupError(
            f"{unknown[0]} is not an attention back end. Leave it out, or name one of {', '.join(ATTENTION_BACKENDS)}."
        )
    if asked:
        logger.info("Attention back end %s was named; ampflash's own kernels serve every layer.", " and ".join(asked))


def _note_number_formats(options: EngineOptions, target: TargetSpec, stored_dtype: str) -> None:
    if options.dtype not in ("auto", "bfloat16"):
        logger.info("--dtype %s has no effect: the engine computes in bfloat16.", options.dtype)
    elif stored_dtype != "bfloat16":
        logger.info("The checkpoint is %s; the engine computes in bfloat16.", stored_dtype)
    if options.quantization is None:
        return
    if target.checkpoint.quantization is None:
        raise StartupError(
            f"--quantization {options.quantization} was given, but {target.checkpoint.source} is not quantized, and "
            "ampflash does not quantize its layers. Leave the flag out, or use an int4 checkpoint."
        )
    logger.info("--quantization %s has no effect: the format is read from the checkpoint.", options.quantization)


def _with_context_limit(target: TargetSpec, max_model_len: int | None) -> TargetSpec:
    if max_model_len is None or max_model_len <= target.max_positions:
        return target
    excess = f"--max-model-len {max_model_len} exceeds the {target.max_positions} positions that the model was made for"
    if os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() not in ("1", "true"):
        raise StartupError(f"{excess}. Lower it, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1.")
    logger.warning("%s; answers may degrade past that point.", excess)
    return replace(target, max_positions=max_model_len)


def _generation_defaults(folder: ModelFolder, options: EngineOptions) -> GenerationDefaults:
    file = "generation_config.json"
    match options.generation_config:
        case "auto":
            stored = parse(GenerationDefaults, folder.optional_json(file), folder.describe(file))
        case "vllm":
            stored = GenerationDefaults()
        case other:
            path = Path(other).expanduser() / file
            stored = parse(GenerationDefaults, read_json(path), str(path))
    overrides = parse(GenerationOverrides, dict(options.override_generation_config), "--override-generation-config")
    if overrides.repetition_penalty != 1:
        raise StartupError("--override-generation-config: repetition_penalty is not supported. Set it to 1.0.")
    defaults = stored.model_copy(update=overrides.model_dump(exclude_unset=True))
    if defaults.repetition_penalty != 1:
        logger.warning("The repetition_penalty of %g in %s is not applied.", defaults.repetition_penalty, file)
    return defaults


def _load_chat(
    folder: ModelFolder, target: TargetSpec, options: EngineOptions, required: bool
) -> tuple[Tokenizer | None, ChatTemplate | None]:
    if options.tokenizer is not None:
        folder = open_model(options.tokenizer, download_dir=options.download_dir)
    if not (folder.path / "tokenizer.json").exists():
        if required:
            raise StartupError(
                f"{folder.name} has no tokenizer.json. Copy it there, or name a model that has it with --tokenizer."
            )
        return None, None
    tokenizer = Tokenizer(folder, needs_bos=target.decoder.family == "gemma4")
    variables = {**tokenizer.named_tokens, **options.default_chat_template_kwargs}
    return tokenizer, load_template(folder, options.chat_template, variables)


def _stop_tokens(folder: ModelFolder, config: Json, tokenizer: Tokenizer | None, vocab_size: int) -> tuple[int, ...]:
    tokens = read_stop_tokens(folder, config)
    if tokenizer is not None and tokenizer.eos is not None:
        tokens.add(tokenizer.eos)
    return tuple(sorted(token for token in tokens if 0 <= token < vocab_size))
