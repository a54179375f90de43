"""Runs the `ampflash` command as a user would, and makes edited copies of the tiny test model."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

CHECKOUT = Path(__file__).parents[3]
MINIATURE = CHECKOUT / "tests" / "miniature"
TARGET = MINIATURE / "target-autoround"
COMPRESSED = MINIATURE / "target-compressed"
ZLAB = MINIATURE / "drafter-zlab"
SPECULATORS = MINIATURE / "drafter-speculators"
CASES = {case["name"]: case for case in json.loads((MINIATURE / "expected.json").read_bytes())["cases"]}
LOGPROB_TOLERANCE = 0.25  # bf16 rounding noise; see tests/miniature/README.md
DELETE = object()
# A shared bytecode cache: dozens of servers start, and each would spend a second compiling packages that ship none.
_BYTECODE = tempfile.TemporaryDirectory()


def user(text):
    return [{"role": "user", "content": text}]


def counting(first, last):
    return ", ".join(str(number) for number in range(first, last + 1))


def copy_of(source, folder, **changes):
    """A copy of a checkpoint with changes to its config. `a__b=1` sets the key b of the object a."""
    copy = Path(
        shutil.copytree(source, Path(tempfile.mkdtemp(dir=folder)) / source.name, copy_function=shutil.copyfile)
    )
    config = json.loads((copy / "config.json").read_bytes())
    for path, value in changes.items():
        *parents, key = path.split("__")
        place = config
        for parent in parents:
            place = place[parent]
        if value is DELETE:
            del place[key]
        else:
            place[key] = value
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def device_flags(device):
    """Flags for `device` with a small KV cache, so that several servers can share a card."""
    return ["--device", device, "--kv-cache-memory-bytes", "256MiB"]


def environment(variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    paths = [str(Path(path).absolute()) for path in inherited.get("PYTHONPATH", "").split(os.pathsep) if path]
    inherited |= {"PYTHONPYCACHEPREFIX": _BYTECODE.name, "PYTHONDONTWRITEBYTECODE": ""}
    return inherited | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"} | (variables or {})


def run(*arguments, env=None):
    command = [sys.executable, "-m", "ampflash", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment(env))


class Server:
    """A server on a free port, ready for requests once entered."""

    def __init__(self, *arguments, module=("ampflash", "serve"), env=None, cwd=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        command = [sys.executable, "-m", *module, "--port", "0", *map(str, arguments)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment(env), cwd=cwd)

    def __enter__(self):
        try:
            self.url = self.wait_for_log(r"Application startup complete.* at (https?://\S+)", seconds=300)[1]
        except BaseException:
            self.process.kill()
            raise
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
        log = self.log
        self._folder.cleanup()
        assert "Traceback" not in log, log

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_log(self, pattern, seconds=30):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return eventually(found, seconds)

    def openai(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def anthropic(self, key="none"):
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, timeout=120)

    def metric(self, name, **labels):
        return metric_in(self.http.get("/metrics").text, name, **labels)

    def cpu_seconds(self):
        """The process's user and system time. Unlike the time on the clock, other programs do not add to it."""
        ticks = Path(f"/proc/{self.process.pid}/stat").read_text().split()[13:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def mebibytes(self, kind):
        """The process's memory: `kind` is "VmRSS" for what it holds now, or "VmHWM" for the most that it has held."""
        return int(re.search(rf"{kind}:\s*(\d+) kB", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024


def metric_in(text, name, **labels):
    families = text_string_to_metric_families(text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"vllm:{name}"]
    assert samples, f"there is no series vllm:{name}"
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def events_of(response):
    """The JSON of each event of a stream in OpenAI's form."""
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]
