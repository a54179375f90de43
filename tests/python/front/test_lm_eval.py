"""lm-eval's `local-completions` scores two small tasks through the server, as transformers does in fp32."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import LOGPROB_TOLERANCE

pytestmark = [pytest.mark.heavy, pytest.mark.hub]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first choice is the right one.
QUESTIONS = {
    "The capital of France is": ["Paris", "Oslo", "a large river in Peru"],
    "Water freezes when it gets very": ["cold", "hot", "loud"],
    "Seven times eight is": ["56", "54", "63"],
    "In German, 'the door' is 'die": ["Tür'", "Straße'", "Brücke'"],
    "A spider has": ["eight legs", "six legs", "two legs"],
    "The largest planet in the solar system is": ["Jupiter", "Mars", "the Moon"],
}
TEXT = "The ferry left at dawn, and by noon the island was a thin line behind us. Nobody spoke until the rain began."
TASKS = {
    "choices": {"output_type": "multiple_choice", "doc_to_text": "start", "doc_to_choice": "ends", "doc_to_target": 0},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
}
ROWS = {
    "choices": [{"start": start, "ends": ends} for start, ends in QUESTIONS.items()],
    "perplexity": [{"text": TEXT}],
}


def run_lm_eval(program, model, home):
    for name, settings in TASKS.items():
        (data := home / f"{name}.json").write_text(json.dumps(ROWS[name]))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        (home / f"{name}.yaml").write_text(json.dumps({"task": name, **source, **settings}))
    scene = [sys.executable, Path(__file__).with_name("lm_eval_scene.py"), program, model, home]
    run = subprocess.run(["unshare", "--map-root-user", "--net", *scene], capture_output=True, text=True, timeout=500)
    assert run.returncode == 0, run.stderr
    (results,), (samples,) = home.glob("*/results_*.json"), home.glob("*/samples_choices_*.jsonl")
    return json.loads(results.read_bytes())["results"], list(map(json.loads, samples.read_bytes().splitlines()))


def test_its_scores_agree_with_transformers(tmp_path):
    program = os.environ.get("AMPFLASH_TEST_LM_EVAL") or pytest.skip("AMPFLASH_TEST_LM_EVAL does not name lm_eval")
    import huggingface_hub
    import torch
    import transformers

    folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    results, samples = run_lm_eval(program, folder, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32").requires_grad_(False)

    def score(tokens, first):
        """The summed logprob of the tokens from `first` on, and whether greedy decoding would write them."""
        rows = model(torch.tensor([tokens])).logits[0, first - 1 : -1].log_softmax(-1)
        return rows[range(len(rows)), tokens[first:]].sum().item(), rows.argmax(-1).tolist() == tokens[first:]

    right = []
    for sample, (start, ends) in zip(samples, QUESTIONS.items(), strict=True):
        sums, greedy = zip(
            *(score(tokenizer.encode(f"{start} {end}"), len(tokenizer.encode(start))) for end in ends), strict=True
        )
        found = sample["filtered_resps"]
        assert [float(value) for value, _ in found] == pytest.approx(sums, abs=LOGPROB_TOLERANCE)
        assert [flag for _, flag in found] == list(map(str, greedy))
        right.append(sums[0] == max(sums))
    assert results["choices"]["acc,none"] == pytest.approx(sum(right) / len(right))
    total, _ = score([tokenizer.bos_token_id, *tokenizer.encode(TEXT)], 1)  # lm-eval starts a text with this token
    wanted = -total / len(TEXT.encode()) / math.log(2)
    assert results["perplexity"]["bits_per_byte,none"] == pytest.approx(wanted, rel=0.01)
