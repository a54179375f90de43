"""`ampflash doctor --long` and `--text`."""

import math
import re
import sys
from contextlib import closing
from dataclasses import replace

import pytest
from ampflash import LLM, SamplingParams, StartupError, _native
from ampflash.doctor.findings import Finding, Status
from ampflash.doctor.long_context import check, runs
from ampflash.doctor.long_context.document import Stage, build_document, text_tokens
from ampflash.doctor.long_context.progress import Workload
from ampflash.doctor.long_context.reading import Reader, Reading
from ampflash.doctor.long_context.text_file import read_text_file
from ampflash.doctor.report import print_report
from ampflash.engine.runner import Runner
from ampflash.options import EngineOptions
from ampflash.startup.prepare import prepare
from harness import TARGET, counting, run

TEXT = "Der Bär sagte: „Grüß dich“ – and left.\nA second line.\n"  # noqa: RUF001


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff{TEXT}".encode("utf-16-be"),
        f"{TEXT}世".encode()[:-1],
    ],
)
def test_a_text_is_read_as_editors_save_it(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert read_text_file(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"%PDF-1.7\n", "is a PDF file"),
        (b"{\\rtf1\\ansi Hello}", "is an RTF file"),
        ("Hello".encode("utf-16-le"), "holds zero bytes"),
        (TEXT.encode("utf-32"), "holds zero bytes"),
        (TEXT.encode("cp1252"), "is not valid UTF-8 at byte 5"),
        ("print(x)  # текст".encode("cp1251"), "is not valid UTF-8 at byte 12"),
        ("print(x)  # 打印结果".encode("gbk"), "is not valid UTF-8 at byte 12"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
    ],
)
def test_what_is_no_plain_text_is_refused(tmp_path, data, said):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(StartupError, match=said):
        read_text_file(tmp_path / "text")


def test_a_bad_file_is_refused_before_any_check(tmp_path):
    result = run("doctor", TARGET, "--text", tmp_path)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert "cannot be read: Is a directory" in result.stderr


@pytest.fixture(scope="module")
def model():
    """A model whose KV cache holds exactly one sequence, as a real card's does at the full context."""
    prepared = prepare(EngineOptions(model=str(TARGET), device="cpu", max_model_len=1040 + 256, max_num_seqs=1))
    plan = _native.plan(prepared.spec)
    return replace(prepared, spec=replace(prepared.spec, kv_cache_bytes=round(plan.cache_bytes / plan.concurrency)))


def test_each_stage_asks_for_secrets_from_all_depths(model):
    opening = text_tokens(model.tokenizer, "<bos> is only text here. " * 300, 1000)
    document = build_document(model.tokenizer, model.writer, opening, [5000, 60_000])
    assert (len(opening), len(document.tokens), document.tokens.count(model.tokenizer.bos)) == (1000, 60_000, 1)
    assert [token for at, token in enumerate(document.tokens) if at not in document.unscored][:1000] == opening
    for stage in document.stages:
        text = model.tokenizer.decode(document.tokens[: stage.end])
        statements = [f"{model.tokenizer.decode(tokens)} {answer}" for tokens, answer in stage.questions]
        depths = [text.index(each[each.rindex("The secret") :]) / len(text) for each in statements]
        assert depths == pytest.approx([0.05 + tenth / 10 for tenth in range(10)], abs=0.05)


def read(model, document, references):
    readings = [Reading() for _ in document.stages]
    with closing(Runner(model.spec)) as runner:
        for stage, reference, reading in zip(document.stages, references, readings, strict=False):
            assert list(Reader(runner, model, document, 8).read(stage, reference, reading))[-1] == stage.end
        return readings, runner.stats().prefill_tokens


def test_stages_read_the_text_once_and_a_model_that_forgets_is_noticed(model):
    document = build_document(model.tokenizer, model.writer, [], [520, 1040])
    (first, second), prefilled = read(model, document, [None, None])
    assert prefilled < 1040 + 300  # the 300 allow for the questions
    with LLM(TARGET, device="cpu", max_model_len=1400) as llm:
        (result,) = llm.generate(document.tokens, SamplingParams(max_tokens=0, prompt_logprobs=0))
    scored = [at for at in range(520, 1040) if at not in document.unscored]
    loss = -sum(result.prompt_logprobs[at][document.tokens[at]].logprob for at in scored) / len(scored)
    assert second.perplexity == pytest.approx(math.exp(loss), rel=0.01)

    target = model.spec.target
    layers = tuple(replace(layer, window=32) for layer in target.decoder.layers)
    forgetful = replace(
        model.spec, kv_cache_bytes=0, target=replace(target, decoder=replace(target.decoder, layers=layers))
    )
    (found, _), _ = read(replace(model, spec=forgetful), document, [first])
    assert (first.recalled, found.recalled) == (1, 0)
    assert found.text_divergence > 1
    assert found.reply_divergence > 0  # small, as the miniature's reply hardly depends on the text
    assert check.judge("", document.stages[0], found, first, {}).status == Status.WARNING


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"recalled": 7, "text_divergence": 0.105}, Status.OK),
        ({"recalled": 6}, Status.WARNING),
        ({"text_divergence": 0.115}, Status.WARNING),
        ({"reply_divergence": 0.015}, Status.WARNING),
        ({"perplexity": 10.3}, Status.WARNING),
    ],
)
def test_only_a_loss_beyond_the_control_s_is_noted(changes, status):
    stage, reference = Stage(1, 9, ()), Reading(perplexity=10, recalled=8)
    reading, control = replace(reference, **changes), replace(reference, text_divergence=0.1)
    assert check.judge("", stage, reading, reference, {stage: control}).status == status
    assert check.judge(runs.CONTROL, stage, reading, reference, {}).status == Status.INFO
    if "perplexity" not in changes:
        assert check.judge("", stage, reading, reference, {stage: reading}).status == Status.OK


def test_a_smaller_cache_reads_further_and_becomes_the_reference_there(monkeypatch, device):
    monkeypatch.setattr(check, "isolated", lambda _, each: each)  # this process has threads, so it must not fork
    monkeypatch.setattr(check, "safe_context", lambda spec: 800 if spec.cache_precision == "bf16" else 1320)
    monkeypatch.setattr(runs, "target_options", lambda _: [{"kv_cache_dtype": "int8_per_token_head"}])
    options = EngineOptions(model=str(TARGET), device=device, kv_cache_dtype="fp8", max_model_len=1320)
    findings = list(check.check_long_context(options, prepare(options).spec, 8, counting(1, 200)))
    assert re.search(r"engines .* \d+ tokens of your text, then a generated text", findings[0].text)
    rows = [re.match(r"to +(\S+).*?  (\D.*)", each.text) for each in findings if each.text.startswith("to ")]
    assert [(row[1], row[2].split("  ")[-1], "reference" in row[2]) for row in rows] == [
        ("544", "As stored", True),
        ("544", runs.CONTROL, False),
        ("544", "--kv-cache-dtype int8_per_token_head", False),
        ("1,064", "--kv-cache-dtype int8_per_token_head", True),
        ("544", runs.SERVED, False),
        ("1,064", runs.SERVED, False),
        *[("544", "Attention with fp16 value sums", False), ("544", "An int8 cache with int8 scores", False)]
        * (device == "cuda"),
    ]
    assert not any(each.status == Status.FAILED for each in findings)
    assert "] 100%" in [each.text for each in findings if each.status == Status.PROGRESS][-1]


def test_one_3090_reads_the_31b_s_whole_context_in_4_bits(full_size):
    drafter = {"model": str(full_size.zlab)}
    options = EngineOptions(model=str(full_size.target), speculative_config=drafter, device="cpu", load_format="dummy")
    contexts = {
        run.name: runs.safe_context(replace(prepare(run.options).spec, devices=(0,)), 24126 * 2**20)
        for run in runs.list_runs(options, prepare(options).spec)
        if run.reads_on or run.name == "As stored"
    }
    assert contexts["As stored"] > 50_000
    assert contexts["--kv-cache-dtype int4_per_token_head"] == 262_144


def test_the_time_left_allows_for_attention_and_loading(full_size):
    target = prepare(EngineOptions(model=str(full_size.target), device="cpu", load_format="dummy")).spec.target
    # Per token, Gemma-4-31B does 30.7e9 multiplications by weights, and 327,680 for each key in its global layers.
    slowdown = 1 + 327_680 * 131_072 / 30.7e9
    progress = Workload(target, [1024, 262_144]).progress(0, 1024, loading_seconds=30, reading_seconds=1)
    assert progress.seconds_left == pytest.approx(30 + 256 * slowdown, rel=0.03)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_stays_out_of_the_report(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert print_report([Finding(Status.PROGRESS, "a", "half"), Finding(Status.OK, "a", "done")])
    printed = capsys.readouterr()
    assert printed.out.split() == ["ok", "a", "done", "1", "ok,", "0", "to", "note,", "0", "failed."]
    assert printed.err.endswith("half\r\x1b[K") if is_terminal else not printed.err
