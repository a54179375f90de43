"""Checks ampflash's outputs, times it and the peers that are installed, and writes one JSON file.

    python benchmarks/measure.py                                    # the 31B and its drafter, with random weights
    python benchmarks/measure.py MODEL -sc '{"model": "DRAFTER"}'   # your own, with the engine flags of `serve`
    python benchmarks/measure.py --device cpu --quick               # the miniature, to try the script

Other sections that the file already holds are kept. docs/performance.md describes the sections.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from ampflash.errors import Error
from dummy_checkpoints import write_all
from dummy_experts import GEMMA_26B, GEMMA_26B_DRAFTER, QWEN_35B, QWEN_35B_DRAFTER
from dummy_gemma_12b import ASSISTANT_12B, INT4_12B
from dummy_qwen import QWEN_DRAFTER, QWEN_TARGET
from harness import CHECKOUT, Json, Run, output_of

# Each section's module and function, the most important first. A module may import packages that are not installed.
SECTIONS = {
    "checks": "checks.outputs",
    "rounds": "rounds.rounds",
    "answers": "rounds.answers",
    "streams": "serving.streams",
    "tool-calls": "tool_calls.tool_calls",
    "serving": "serving.serving",
    "http": "server.overhead",
    "matmul": "matmul.formats",
    "gguf-matmul": "matmul.ggml_types",
    "marlin": "matmul.beside_marlin",
    "humming": "humming_matmul.beside_humming",
    "llama.cpp": "llama.beside_llama_cpp",
    "attention": "attention.beside_peers",
    "attention-variants": "attention.variants",
    "long-context": "rounds.long_context",
    "memory": "rounds.memory",
    "sleep": "sleep.levels",
    "disk-cache": "disk_cache.restart",
    "drafting": "drafting.drafting",
    "lookup": "lookup.replayed",
    "lookup-time": "lookup.host_time",
    "masks": "masks.masks",
    "qwen": "qwen.rounds",
    "qwen-memory": "qwen.memory",
    "qwen-llama.cpp": "qwen.beside_llama_cpp",
    "qwen-image": "images.qwen",
    "12b": "images.gemma_12b",
    "26b": "experts.rounds",
    "26b-memory": "experts.memory",
    "26b-budget": "row_budget.budget",
    "26b-llama.cpp": "experts.beside_llama_cpp",
    "35b": "experts.rounds",
    "35b-memory": "experts.memory",
    "35b-budget": "row_budget.budget",
    "35b-llama.cpp": "experts.beside_llama_cpp",
    "expert-matmul": "expert_matmul.grouped",
    "expert-humming": "humming_experts.beside_humming",
    "gguf": "gguf_files.stock",
    "gguf-mixed": "gguf_files.mixed",
}
DEFAULT_SECTIONS = list(SECTIONS)[: list(SECTIONS).index("long-context")]
# The target and drafter of the sections that do not take Gemma-4-31B by default.
OWN_MODELS = dict.fromkeys(("qwen", "qwen-memory", "qwen-llama.cpp", "qwen-image"), (QWEN_TARGET, QWEN_DRAFTER))
OWN_MODELS |= {"12b": (INT4_12B, ASSISTANT_12B)}
OWN_MODELS |= dict.fromkeys(("26b", "26b-memory", "26b-budget", "26b-llama.cpp"), (GEMMA_26B, GEMMA_26B_DRAFTER))
OWN_MODELS |= dict.fromkeys(("35b", "35b-memory", "35b-budget", "35b-llama.cpp"), (QWEN_35B, QWEN_35B_DRAFTER))


def run_section(name: str, run: Run) -> None:
    module, function = SECTIONS[name].split(".")
    with run.attempt("The section"):
        run.describe_machine()
        run.save()
        getattr(import_module(f"sections.{module}"), function)(run)
    run.save()


def in_own_process(name: str, run: Run) -> Json:
    """Runs one benchmark in a forked process, so that a crash or CUDA fault does not end the others."""
    began = time.monotonic()
    run.save()
    child = multiprocessing.get_context("fork").Process(target=run_section, args=(name, run))
    child.start()
    child.join()
    section = json.loads(run.progress_file.read_bytes()) | {"seconds": round(time.monotonic() - began)}
    if child.exitcode:
        section["failed"]["The section"] = f"Its process ended with status {child.exitcode}."
    return section


def measure(given: argparse.Namespace, base: Run) -> bool:
    """Runs the chosen benchmarks. Returns whether something was measured and nothing failed."""
    sections = json.loads(given.output.read_bytes()) if given.output.exists() else {}
    commit = given.commit or output_of("git", "-C", CHECKOUT, "describe", "--always", "--dirty") or "unknown"
    checks, done = "not run", []
    for name in (name for name in SECTIONS if {name, "all"} & set(given.sections)):
        print(f"== {name}", flush=True)
        record = {"date": time.strftime("%Y-%m-%d", time.gmtime()), "commit": commit}
        record |= {"quick": given.quick, "rows": {}, "skipped": {}, "failed": {}}
        section = in_own_process(name, replace(base, section=record).with_default_model(*OWN_MODELS.get(name, ())))
        if name == "checks":
            checks = "failed" if section["failed"] else "incomplete" if section["skipped"] else "passed"
        done.append(section | {"checks": checks})
        if section["rows"] or not sections.get(name, {}).get("rows"):
            sections[name] = done[-1]
        else:  # this run measured nothing, so keep the earlier results
            sections[name]["later_attempt"] = done[-1]
        given.output.write_text(json.dumps(sections, indent=1) + "\n")
        print(f"   {section['seconds']} s, {len(section['failed'])} failed; saved in {given.output}", flush=True)
    return any(section["rows"] for section in done) and not any(section["failed"] for section in done)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    flag = parser.add_argument
    flag(
        "--sections",
        nargs="+",
        choices=[*SECTIONS, "all"],
        default=DEFAULT_SECTIONS,
        help="default: those before long-context",
    )
    flag("--output", type=Path, default=Path("measurements.json"), help="default: %(default)s")
    flag("--quick", action="store_true", help="tiny lengths, whose figures mean nothing")
    flag("--commit", help="to record, where there is no git checkout")
    flag("--matmul-benchmark", type=Path, default=CHECKOUT / "build/native/linear_benchmark", help="linear.cpp, built")
    given, engine_flags = parser.parse_known_args()
    if not given.output.parent.is_dir():
        parser.error(f"there is no folder {given.output.parent}")
    with tempfile.TemporaryDirectory() as folder:
        write_all(Path(folder))
        base = Run(engine_flags, given.quick, given.matmul_benchmark.absolute(), Path(folder))
        try:
            base.with_default_model()
        except Error as error:
            parser.error(str(error))
        return 0 if measure(given, base) else 1


if __name__ == "__main__":
    sys.exit(main())
