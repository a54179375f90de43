"""Serves a model and runs lm-eval on it: `lm_eval_scene.py LM_EVAL MODEL HOME`, inside a new network namespace.

HOME holds the tasks, and gets the results. lm-eval sees no other variable, and no network but the loopback.
"""

import subprocess
import sys

from codex_scene import raise_loopback
from harness import Server, device_flags

if __name__ == "__main__":
    lm_eval, model, home = sys.argv[1:]
    raise_loopback()
    with Server(model, *device_flags("cpu")) as server:
        command = [
            *(lm_eval, "--model", "local-completions", "--batch_size", "4", "--tasks", "choices,perplexity"),
            *("--model_args", f"model={model},base_url={server.url}/v1/completions"),
            *("--include_path", home, "--output_path", home, "--log_samples"),
        ]
        variables = {"HOME": home, "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
        subprocess.run(command, env=variables, cwd=home, check=True)
