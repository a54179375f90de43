"""What every benchmark in sections/ gets from measure.py: the engine's options, and a place to record results."""

import json
import os
import platform
import re
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from ampflash import _native
from ampflash.checkpoints.locate import open_model
from ampflash.cli.engine_flags import add_engine_flags, take_engine_options
from ampflash.cli.parser import Parser
from ampflash.doctor.report import without_private_parts
from ampflash.engine.runner import Runner
from ampflash.errors import StartupError
from ampflash.options import EngineOptions
from ampflash.startup.devices import CPU, choose_devices
from ampflash.startup.prepare import prepare
from dummy_checkpoints import DRAFTER, MINIATURE, TARGET

Json = dict[str, Any]
CHECKOUT = Path(__file__).resolve().parents[1]
MINIATURE_DRAFTER = {"model": str(MINIATURE / "drafter-zlab"), "embedding_scale": 16}
PACKAGES = {name: name for name in ("ampflash", "torch", "triton", "vllm", "marlin")}  # import name to package name
PACKAGES |= {"flashinfer": "flashinfer-python", "llama_cpp": "llama-cpp-python", "humming": "humming-kernels"}
CONTEXT, PREFILL = 1024, 8192  # the prompts' lengths when timing rounds, and when timing prefill
SAMPLERS = {"temperature": 0.6, "top_k": 64, "top_p": 0.95}
MEMORY_OF_A_3090 = "--gpu-memory-limit 22.5GiB --gpu-memory-utilization 0.96"


class Skip(Exception):
    """The measurement does not apply here."""


def output_of(*command: object) -> str:
    """Runs a command and returns its output, or "" if the program is missing or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(list(map(str, command)), text=True, stderr=subprocess.DEVNULL).strip()
    return ""


def forced_acceptance(tokens: int) -> str:
    return f"-sc.rejection_sample_method synthetic -sc.synthetic_acceptance_length {tokens}"


def public_name(model: str) -> str:
    """The model's name without private paths: a local folder's last component, or a hub name."""
    folder = Path(model).expanduser()
    return folder.resolve().name if folder.exists() or folder.is_absolute() else model


@dataclass
class Run:
    engine_flags: list[str]
    quick: bool
    matmul_benchmark: Path
    folder: Path  # temporary; holds the dummy checkpoints
    section: Json = field(default_factory=dict)

    def _given(self, flags: str = "") -> Json:
        parser = Parser(prog="measure.py")
        add_engine_flags(parser)
        return parser.read([*self.engine_flags, *flags.split()])

    def with_default_model(self, target: str = TARGET, drafter: str = DRAFTER) -> "Run":
        """Unless the user names a model, takes these dummy checkpoints, or on a CPU the miniature."""
        given, default = self._given(), []
        if "model" not in given and given.get("device") == "cpu":
            default = [str(MINIATURE / "target-autoround"), "-sc", json.dumps(MINIATURE_DRAFTER)]
        elif "model" not in given:
            speculation = json.dumps({"model": str(self.folder / drafter)})
            default = [str(self.folder / target), "-sc", speculation, "--load-format", "dummy"]
        run = replace(self, engine_flags=[*default, *self.engine_flags])
        take_engine_options(run._given())  # refuses a bad flag before any section starts
        return run

    def options(self, flags: str = "") -> EngineOptions:
        """The engine options from the user's command line plus `flags`. Also records the model's name."""
        self._describe_model(take_engine_options(self._given()))
        return take_engine_options(self._given(flags))

    def config(self) -> Json:
        options = self.options()
        return open_model(options.model, options.revision, options.download_dir).config()

    def miniature(self) -> EngineOptions:
        """The engine options for the tiny trained test model, in bf16, on the user's devices."""
        placement = {name: getattr(self.options(), name) for name in ("device", "devices", "tensor_parallel_size")}
        model = {"model": str(MINIATURE / "target-autoround"), "speculative_config": MINIATURE_DRAFTER}
        options = EngineOptions(**model, **placement, decode_arithmetic="bf16", prefill_arithmetic="bf16")
        self._describe_model(options)
        return replace(options, kv_cache_memory_bytes=2**28, enable_prefix_caching=False)

    def engine(self, flags: str = "", int8_scores: bool = False, **fields: Any) -> closing[Runner]:
        """`int8_scores` adds attention's int8 Q.K to an arithmetic that `flags` names, as `auto` may choose both."""
        spec = prepare(replace(self.options(flags), **fields)).spec
        return closing(Runner(replace(spec, autotune=replace(spec.autotune, int8_scores=int8_scores))))

    def need_drafter(self) -> None:
        if not self.options().speculative_config:
            raise Skip("There is no --speculative-config.")

    def devices(self) -> tuple[int, ...]:
        return choose_devices(take_engine_options(self._given()))

    def card(self) -> int:
        if CPU in self.devices():
            raise Skip("It needs a CUDA card.")
        return self.devices()[0]

    def scaled(self, length: int) -> int:
        return max(length // 128, 2) if self.quick else length

    def record(self, row: str, figures: Json) -> None:
        """Records results in a table row. Columns named "Goal..." are targets for an H100, and are not published."""
        figures = {name: value for name, value in figures.items() if value is not None}
        figures = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.5g}"))
        self.section["rows"].setdefault(row, {}).update(figures)
        print(f"   {row}: {figures}", flush=True)
        self.save()

    @contextmanager
    def attempt(self, subject: str) -> Iterator[None]:
        """Records a skip or failure inside the `with` block, instead of letting it end the benchmark."""
        try:
            yield
        except Exception as error:
            skipped = isinstance(error, Skip | StartupError | ModuleNotFoundError) or "out of memory" in str(error)
            if not skipped:
                traceback.print_exc()
            outcome = "skipped" if skipped else "failed"
            self.section[outcome][subject] = self._public(str(error) if skipped else f"{type(error).__name__}: {error}")
            print(f"   {subject} {outcome}: {self.section[outcome][subject]}", flush=True)
            self.save()

    @property
    def progress_file(self) -> Path:
        return self.folder / "section.json"

    def save(self) -> None:
        versions = self.section.setdefault("versions", {"python": platform.python_version()})
        for package in (name for module, name in PACKAGES.items() if module in sys.modules and name not in versions):
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        self.progress_file.write_text(json.dumps(self.section))

    def describe_machine(self) -> None:
        devices = self.devices()
        self.section["cores"] = len(os.sched_getaffinity(0))
        if CPU in devices:
            self.section["card"] = "CPU"
            return
        names = [_native.cards()[card].name for card in dict.fromkeys(devices)]
        # nvidia-smi may number the cards differently from CUDA, so match them by name.
        listed = output_of("nvidia-smi", "--query-gpu=name,driver_version,power.limit", "--format=csv,noheader")
        real_names = [name.partition(" limited to ")[0] for name in names]  # drops the 3090 emulation's suffix
        found = [line.split(", ") for line in listed.splitlines() if line.partition(",")[0] in real_names]
        self.section["card"] = " and ".join(names)
        self.section["driver"] = found[0][1] if found else None
        self.section["power_limit"] = " or ".join(sorted({line[2] for line in found})) or None
        self.section["versions"]["cuda"] = _native.driver_cuda_version()  # the driver's, as 1000 * major + 10 * minor

    def _describe_model(self, options: EngineOptions) -> None:
        drafter = dict(options.speculative_config or {})
        names = filter(None, (options.model, drafter.pop("model", drafter.get("method"))))
        weights = ", random weights" * (options.load_format == "dummy")
        self.section["model"] = " with ".join(map(public_name, names)) + weights
        # Record the non-default settings, except free text, which may hold a private path.
        self.section["settings"] = {}
        for name, value in (asdict(options) | drafter).items():
            is_public = isinstance(value, int | float) or name.endswith(("dtype", "precision", "arithmetic"))
            if is_public and value != getattr(EngineOptions, name, None):
                self.section["settings"][name] = value

    def _public(self, text: str) -> str:
        """Removes secrets, paths, and the user's and host's names from `text`."""
        given = self._given()
        for model in filter(None, (given["model"], (given.get("speculative_config") or {}).get("model"))):
            text = text.replace(model.rstrip("/"), public_name(model))
        text = re.sub(r"(?<![\w:/])(~|\.*)/[^\s'\"]+", "<path>", without_private_parts(text))
        for name in filter(None, (platform.node(), os.environ.get("USER"))):
            text = re.sub(rf"\b{re.escape(name)}\b", "<name>", text)
        return " ".join(text.split())[:400]
