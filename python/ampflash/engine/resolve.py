"""From the user's options to everything that the engine and the front need. Cheap checks come before downloads."""

from dataclasses import dataclass, replace

from ampflash.chat.template import ChatTemplate, load_template
from ampflash.chat.tokenizer import Tokenizer
from ampflash.checkpoints.files import read_json, user_path
from ampflash.checkpoints.folder import ModelFolder, open_model
from ampflash.checkpoints.generation import GenerationDefaults, GenerationOverrides, read_stop_tokens
from ampflash.engine.devices import choose_devices
from ampflash.engine.options import EngineOptions
from ampflash.engine.probe import with_probe
from ampflash.engine.prompting import as_prompt
from ampflash.engine.sketch import sketch
from ampflash.engine.specs import DFlashSpec, EngineSpec, TargetSpec
from ampflash.engine.trials import with_trial_text
from ampflash.errors import StartupError
from ampflash.schema import Json, parse


@dataclass(frozen=True)
class Resolved:
    spec: EngineSpec
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    defaults: GenerationDefaults
    stop_tokens: tuple[int, ...]

    def prompt(self, question: str) -> tuple[int, ...]:
        if self.tokenizer is None:
            raise StartupError(f"{self.spec.target.checkpoint.source} has no tokenizer. Name one with --tokenizer.")
        return tuple(self.tokenizer.encode(as_prompt(question, self.template)))


def resolve(options: EngineOptions, *, need_tokenizer: bool = False) -> Resolved:
    sketched = sketch(options, choose_devices(options))
    folder, target = sketched.folder, sketched.spec.target
    defaults = _generation_defaults(folder, options)
    tokenizer, template = _load_chat(folder, target, options, need_tokenizer)
    stop_tokens = _stop_tokens(folder, sketched.config, tokenizer, target.vocab_size)
    spec = sketched.spec if options.load_format == "dummy" else sketched.with_weights()
    if isinstance(spec.drafter, DFlashSpec):
        spec = replace(spec, drafter=with_probe(spec.drafter, tokenizer, template, stop_tokens))
    return Resolved(with_trial_text(spec, tokenizer, template), tokenizer, template, defaults, stop_tokens)


def _generation_defaults(folder: ModelFolder, options: EngineOptions) -> GenerationDefaults:
    file = "generation_config.json"
    match options.generation_config:
        case "auto":
            stored = parse(GenerationDefaults, folder.optional_json(file), folder.describe(file))
        case "vllm":
            stored = GenerationDefaults()
        case other:
            path = user_path(other) / file
            stored = parse(GenerationDefaults, read_json(path), str(path))
    overrides = parse(GenerationOverrides, dict(options.override_generation_config), "--override-generation-config")
    return stored.model_copy(update=overrides.model_dump(exclude_unset=True))


def _load_chat(
    folder: ModelFolder, target: TargetSpec, options: EngineOptions, required: bool
) -> tuple[Tokenizer | None, ChatTemplate | None]:
    if options.tokenizer is not None:
        folder = open_model(options.tokenizer, download_dir=options.download_dir)
    if not folder.has("tokenizer.json"):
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
