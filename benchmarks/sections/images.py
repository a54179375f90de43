"""Times an image through Qwen's vision tower, and Gemma-4-12B within the memory of a 12 GB card."""

from ampflash.timing import used_bytes
from harness import CONTEXT, PREFILL, Run, Skip
from sections.rounds import record_contexts
from sections.serving import Client, time_image

DEFAULT_SHARE_OF_12_GB = "--gpu-memory-limit 11000MiB"  # about the default 0.92 of an RTX 3060's memory


def qwen(run: Run) -> None:
    """A cache that cannot hold the whole context moves the tower to host memory, as on one 3090."""
    with run.engine("--kv-cache-memory-bytes 1GiB", speculative_config=None) as runner:
        time_image(run, Client(runner), goal=None)


def gemma_12b(run: Run) -> None:
    if run.config().get("model_type") != "gemma4_unified":
        raise Skip("The section is for Gemma-4-12B.")
    with run.engine(DEFAULT_SHARE_OF_12_GB) as runner:
        record_contexts(run, runner, [CONTEXT, PREFILL], ", 16 rows", 16)
        with run.attempt("An image"):
            time_image(run, Client(runner), goal=None)
        figures = {"Longest context": runner.plan.max_model_len, "In use, GiB": used_bytes(runner.spec.devices) / 2**30}
        run.record("Memory", figures)
