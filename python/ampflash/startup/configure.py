"""Start-up's first stage: builds the EngineSpec from the options and the models' configs, without their weights."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from ampflash import _native
from ampflash.checkpoints.drafter import Drafter, find_target, is_drafter, refuse_other_drafters
from ampflash.checkpoints.files import merged
from ampflash.checkpoints.gguf.companions import Companions
from ampflash.checkpoints.gguf.model import GgufModel
from ampflash.checkpoints.locate import open_model
from ampflash.checkpoints.quantization import is_quantized
from ampflash.checkpoints.source import ModelSource
from ampflash.checkpoints.target import Outline, read_target, with_target_weights
from ampflash.checkpoints.vision import most_images, read_vision, with_vision_weights
from ampflash.errors import StartupError
from ampflash.options import DirectOptions, EngineOptions
from ampflash.schema import Json, parse
from ampflash.specs import EngineSpec, TargetSpec
from ampflash.startup.devices import CPU, check_cpu_fallback, choose_devices, nccl_library
from ampflash.startup.precision import with_precisions
from ampflash.startup.speculation import SpeculativeConfig, choose_drafter, parse_speculative_config

logger = logging.getLogger(__name__)

_ATTENTION_BACKENDS = ("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "TREE_ATTN")
_BOUNDLESS_BYTES = 2**44


@dataclass(frozen=True)
class ConfiguredModel:
    spec: EngineSpec  # fit only for planning: it has random weights, or tensors whose data may be missing
    source: ModelSource
    config: Json
    drafter: Drafter | None
    drafter_named_target: bool

    def plan(self, card_bytes: int = 0) -> _native.MemoryPlan:
        """Plans the memory without loading anything. Raises StartupError if the engine would refuse this spec."""
        try:
            return _native.plan(self.spec, card_bytes)
        except _native.OutOfMemory as error:
            raise StartupError(f"{error}{self._advice_to_quantize()}") from None
        except _native.Error as error:
            raise StartupError(str(error)) from None

    def with_weights(self) -> EngineSpec:
        """Returns the spec with its weight files, downloading any that are missing.

        Before a download, raises StartupError if the model certainly does not fit in memory.
        """
        sources = [self.source, *([self.drafter.source] if self.drafter else [])]
        if self.drafter_named_target or any(source.needs_download() for source in sources):
            try:
                _native.plan(_smallest(self.spec))
            except _native.Error:
                self.plan()  # raises too, but its message gives the real spec's sizes, not `_smallest`'s
        return self._with_weights_from(lambda source: source)

    def with_weights_at_hand(self) -> EngineSpec:
        """Like `with_weights`, but downloads nothing. A model with no local weights gets random ones."""
        return self._with_weights_from(lambda source: source if source.has_weights() else None)

    def for_planning(self, options: EngineOptions) -> EngineSpec:
        """The spec, plus the list of tensors of each GGUF model, since a config alone does not give their sizes."""

        def planned(source: ModelSource) -> ModelSource | None:
            if (found := source.for_planning()) and options.load_format == "dummy":
                raise StartupError(
                    f"--load-format dummy cannot imitate a GGUF file such as {source.name}. Leave the flag out; "
                    "`ampflash plan` needs only the file's header."
                )
            return found

        return self._with_weights_from(planned)

    def _with_weights_from(self, reader: Callable[[ModelSource], ModelSource | None]) -> EngineSpec:
        """The spec with the target's and the drafter's tensors filled in.

        `reader` maps each model's source to the source to read its tensors from, or to None to skip that model.
        """
        drafter = self.spec.drafter
        if self.drafter and drafter and drafter.has_weights and (source := reader(self.drafter.source)):
            drafter = replace(self.drafter, spec=drafter, source=source).with_weights()
        if not (source := reader(self.source)):
            return replace(self.spec, drafter=drafter)
        target = with_target_weights(self.spec.target, source)
        vision = self.spec.vision and with_vision_weights(self.spec.vision, target.checkpoint)
        return replace(self.spec, drafter=drafter, target=target, vision=vision)

    def _advice_to_quantize(self) -> str:
        if not (self.drafter and self.drafter_named_target) or is_quantized(self.spec.target.checkpoint):
            return ""
        return (
            f". The drafter names {self.source.name}, which is not quantized: pass an int4 checkpoint of it as --model "
            "(Intel/gemma-4-31B-it-int4-AutoRound for Gemma-4-31B), with "
            f"""--speculative-config '{{"model": "{self.drafter.source.name}"}}'."""
        )


def configure_here(options: EngineOptions) -> ConfiguredModel:
    """Configures the model for this machine's cards, or for its CPU."""
    configured = configure(options, choose_devices(options))
    if options.device == "auto" and CPU in configured.spec.devices:
        unlimited = replace(_smallest(configured.spec), memory_limit_bytes=0, kv_cache_bytes=0, memory_utilization=1.0)
        check_cpu_fallback(options, replace(configured, spec=unlimited).plan(_BOUNDLESS_BYTES).weight_bytes)
    return configured


def configure(options: EngineOptions, devices: tuple[int, ...]) -> ConfiguredModel:
    speculation = parse_speculative_config(options.speculative_config) if options.speculative_config else None
    _note_attention_backends(options.attention_backend, speculation.attention_backend if speculation else None)
    source, speculation = _open_target(options, speculation)
    config = merged(source.config(), options.hf_overrides)
    target = _with_context_limit(read_target(source, config), options.max_model_len)
    drafter = choose_drafter(speculation, target, source, config, options) if speculation else None
    spec = EngineSpec(
        target=target,
        drafter=drafter.spec if isinstance(drafter, Drafter) else drafter,
        vision=read_vision(source, config, target, options),
        devices=devices,
        nccl_library=nccl_library(),
        max_model_len=options.max_model_len or 0,
        memory_utilization=options.gpu_memory_utilization,
        memory_limit_bytes=options.gpu_memory_limit or 0,
        kv_cache_bytes=options.kv_cache_memory_bytes or 0,
        prefix_caching=options.enable_prefix_caching,
        host_cache_bytes=int(options.swap_space * 2**30),
        forced_acceptance=(speculation and speculation.synthetic_acceptance_length) or 0.0,
        try_host_all_reduce=not options.disable_custom_all_reduce,
        sleep_mode=options.enable_sleep_mode or options.sleep_idle_seconds > 0,
        use_graphs=not options.enforce_eager,
        **{field.name: getattr(options, field.name) for field in fields(DirectOptions)},
    )
    found = drafter if isinstance(drafter, Drafter) else None
    configured = ConfiguredModel(spec, source, config, found, drafter_named_target=source.name != options.model)
    spec = configured.for_planning(options)
    _note_number_formats(options, spec.target, parse(Outline, config, source.name).dtype)
    return replace(configured, spec=with_precisions(spec, options))


def _smallest(spec: EngineSpec) -> EngineSpec:
    """The spec as if all embeddings and LM heads shared one table, which gives a lower bound on its memory."""
    return replace(spec, target=replace(spec.target, tied_head=True), drafter=spec.drafter and spec.drafter.smallest())


def _open_target(
    options: EngineOptions, speculation: SpeculativeConfig | None
) -> tuple[ModelSource, SpeculativeConfig | None]:
    """Opens the target model.

    If --model is a drafter in the `speculators` format, the target is the model that its config names, and the returned
    speculative config has --model as the drafter.
    """
    mtp = speculation is not None and speculation.wants_own_mtp(options.model)
    companions = Companions(tower=most_images(options) > 0, mmproj=options.mmproj, mtp=mtp)
    source = open_model(options.model, options.revision, options.download_dir, companions)
    if options.mmproj is not None and not isinstance(source, GgufModel):
        raise StartupError(f"--mmproj goes only with a GGUF file, and {source.name} is none. Leave the flag out.")
    config = source.config()
    if not is_drafter(source, config):
        return source, speculation
    refuse_other_drafters(source, config)
    speculation = speculation or SpeculativeConfig()
    if speculation.model not in (None, options.model):
        raise StartupError(
            f"--model {source.name} is a drafter, as is {speculation.model}. Pass the target as --model."
        )
    name = find_target(source, config)
    logger.info("%s is a drafter; serving its target, %s, with it.", source.name, name)
    try:
        target = open_model(name, download_dir=options.download_dir)
    except StartupError as error:
        raise StartupError(
            f"{source.name} is a drafter for {name}. {error} Or pass the target as --model, and the drafter in "
            "--speculative-config."
        ) from None
    return target, speculation.model_copy(update={"model": options.model, "revision": options.revision})


def _note_attention_backends(*names: str | None) -> None:
    asked = dict.fromkeys(name.upper() for name in names if name and name.lower() != "auto")
    if unknown := [name for name in asked if name not in _ATTENTION_BACKENDS]:
        raise StartupError(
            f"{unknown[0]} is not an attention back end. Leave it out, or name one of {', '.join(_ATTENTION_BACKENDS)}."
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
    if not is_quantized(target.checkpoint):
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
