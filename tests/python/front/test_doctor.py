"""`ampflash doctor` passes what works, and fails what does not."""

import json
import math
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest
from ampflash import _native
from ampflash.doctor import lossy_options, precision, self_test
from ampflash.doctor.comparison import Choice, divergence, led_along
from ampflash.doctor.findings import Status
from ampflash.doctor.machine import check_cards
from ampflash.doctor.questions import greedy_requests
from ampflash.doctor.report import without_private_parts
from ampflash.doctor.speculation import check_model, judge_texts
from ampflash.doctor.tiny_gemma import tiny_gemma
from ampflash.engine.replies import events_of
from ampflash.engine.runner import Runner
from ampflash.errors import Error
from ampflash.options import EngineOptions
from ampflash.startup.devices import CPU
from ampflash.startup.prepare import prepare
from harness import CHECKOUT, TARGET, ZLAB, copy_of, run


def findings_in(report):
    """Splits a report into (status, subject, text) tuples, with wrapped lines joined."""
    lines = re.sub(r"\n {19}", " ", report).splitlines()[:-2]
    return [(line[:6].strip(), line[6:19].strip(), line[19:]) for line in lines]


def about(subject, report):
    return [(status, text) for status, named, text in findings_in(report) if named == subject]


def test_a_sound_machine_and_model_with_serve_s_own_flags(device):
    drafter = json.dumps({"model": str(ZLAB), "embedding_scale": 16})
    place = ["--devices", "0,0"] if device == "cuda" else ["--device", "cpu"]
    result = run(
        *("doctor", TARGET, "-sc", drafter, *place, "--kv-cache-memory-bytes", "64MiB", "--max-tokens", 5),
        *("--port", 1, "--api-key", "sk-private", "--trust-remote-code"),
        env={"HOME": str(CHECKOUT)},
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert result.stdout.endswith(" 0 failed.\n")
    assert "~/tests/miniature/target-autoround starts" in result.stdout
    assert str(CHECKOUT) not in result.stdout
    assert "sk-private" not in result.stdout
    assert [status for status, _ in about("kernels", result.stdout)] == ["ok"] * (9 if device == "cuda" else 2)
    assert [status for status, _ in about("copy 0 > 0", result.stdout)] == ["ok"] * (device == "cuda")
    assert len(about("power 0", result.stdout)) == (device == "cuda")
    assert [status for status, _ in about("speculation", result.stdout)] == ["ok"]
    divergences = {name: float(mean) for mean, name in re.findall(r"mean (\S+),.*%: (.*)", result.stdout)}
    assert divergences["As served, with your flags"] == 0
    assert 0 < divergences["--kv-cache-dtype fp8"] < 0.01
    assert {"--embedding-precision int8", "--prefill-arithmetic int8"} < divergences.keys()
    rates = [float(text.split()[0]) for _, text in about("acceptance", result.stdout)]
    assert len(rates) == 5
    assert all(1.2 < rate <= 4 for rate in rates)


# A script that fakes two cards. Copies from card 0 lose their last 4 KiB, and copies from card 1 run the code that a
# test substitutes for FAULT.
FAKE_MACHINE = """
import os, sys, threading, types
from ampflash import _native, cli
from ampflash.doctor import examination, findings, nvml, speed

def copy(source, destination, data):
    if source == 1:
        FAULT
    return types.SimpleNamespace(direct=True, seconds=0.01, arrived=data[:-4096] + bytes(4096))

_native.driver_cuda_version = lambda: 13000
_native.cards = lambda: [_native.Card("RTX 3090", (8, 6), 24126 << 20)] * 2 + [_native.Card("GTX 1080", (6, 1))]
_native.free_bytes = lambda card: (23 - 13 * card) << 30
_native.copy_between_cards = copy
examination._examine_kernels = lambda devices, **_: [findings.Finding(findings.Status.OK, "kernels", f"{devices}")]
_native.pci_address = speed.Sensors = str
speed.read_under_load = lambda *_: nvml.Reading(350, 350, 340, 1560, False, False, nvml.Link(3, 4), None)
examination.TIMEOUT_SECONDS = TIMEOUT
sys.exit(cli.main(["doctor"]))
"""


def run_on_fake_cards(fault, timeout=60, before=""):
    program = before + FAKE_MACHINE.replace("FAULT", fault).replace("= TIMEOUT", f"= {timeout}")
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("fault", "timeout", "said"),
    [
        ("threading.Event().wait()", 3, "No answer within 3 seconds. .* NCCL_P2P_DISABLE=1"),
        ("os.kill(os.getpid(), 11)", 60, "The check's process ended: Segmentation fault"),
    ],
)
def test_a_link_that_does_not_deliver_hides_no_other_check(fault, timeout, said):
    result = run_on_fake_cards(fault, timeout)
    assert (result.returncode, result.stderr) == (1, "")
    assert [about(f"card {card}", result.stdout)[0][0] for card in range(3)] == ["ok", "warn", "warn"]
    ((status, text),) = about("copy 0 > 1", result.stdout)
    assert (status, text.split(".")[0]) == ("FAIL", "1 of 8,192 pages did not arrive by peer access")
    ((status, text),) = about("copy 1 > 0", result.stdout)
    assert status == "FAIL"
    assert re.match(said, text)
    assert about("kernels", result.stdout) == [("ok", "(0, 1)")]
    assert [about(subject, result.stdout)[0][0] for subject in ("power 1", "two cards")] == ["ok", "warn"]


def test_a_broken_link_that_nccl_is_told_to_avoid_fails_nothing():
    result = run_on_fake_cards("raise _native.Error('no')", before="import os; os.environ['NCCL_P2P_DISABLE'] = '1'")
    assert [about(f"copy {way}", result.stdout)[0][0] for way in ("0 > 1", "1 > 0")] == ["warn", "warn"]


@pytest.mark.parametrize(("needs", "status"), [({}, Status.WARNING), ({"device": "cuda"}, Status.FAILED)])
def test_no_driver_fails_only_who_asks_for_a_card(monkeypatch, needs, status):
    monkeypatch.setattr(_native, "driver_cuda_version", lambda: 0)
    (finding,) = check_cards(EngineOptions(model="m", **needs))
    assert (finding.status, "580 or newer" in finding.text) == (status, True)


def test_the_one_card_is_still_tried_when_two_were_asked_for(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(_native, "driver_cuda_version", lambda: 13000)
    monkeypatch.setattr(_native, "cards", lambda: [_native.Card("RTX 3090", (8, 6), 24126 << 20)])
    monkeypatch.setattr(_native, "free_bytes", lambda _: 23 << 30)
    check = check_cards(EngineOptions(model="m", tensor_parallel_size=2))
    assert [next(check).status for _ in range(3)] == [Status.OK, Status.OK, Status.FAILED]
    with pytest.raises(StopIteration) as end:
        next(check)
    assert end.value.value == (0,)


@pytest.fixture(scope="module")
def reference():
    return self_test._run(tiny_gemma((CPU,)), None)


def with_layer(model, index, **changes):
    layers = list(model.decoder.layers)
    layers[index] = replace(layers[index], **changes)
    return replace(model, decoder=replace(model.decoder, layers=tuple(layers)))


@pytest.mark.parametrize(
    ("part", "layer", "fault"),
    [("target", 0, {"window": 127}), ("drafter", 1, {"causal": True})],
    ids=["a window one key short", "a causal mask on the drafts"],
)
def test_the_self_test_notices_wrong_attention(reference, device, part, layer, fault):
    devices = (0 if device == "cuda" else CPU,)
    wrong = with_layer(getattr(tiny_gemma(devices), part), layer, **fault)
    (finding,) = self_test.check_kernels(devices, reference, self_test.PLAIN._replace(changes={part: wrong}), True)
    assert (finding.status, "wrong results" in finding.text) == (Status.FAILED, True)


def test_the_self_test_passes_qwen_s_layers_and_notices_a_wrong_decay(device):
    devices, variant = (0 if device == "cuda" else CPU,), self_test.DELTA_NET
    reference = self_test._run(variant.model((CPU,)), None)
    wrong = with_layer(variant.model(devices).target, 0, stores_decay_rates=True)
    for changes, status in (({}, Status.OK), ({"target": wrong}, Status.FAILED)):
        (finding,) = self_test.check_kernels(devices, reference, variant._replace(changes=changes), True)
        assert finding.status == status, finding.text


def test_logprobs_that_are_no_numbers_fail(reference):
    spoilt = [*reference.decoded[:-1], Choice(0, dict.fromkeys(reference.decoded[-1].top, math.nan))]
    assert self_test._worst(reference.decoded, spoilt) == math.inf


def test_drafts_that_change_the_text_and_a_drafter_that_misses(tmp_path):
    drafter = {"model": str(copy_of(ZLAB, tmp_path, dflash_config__target_layer_ids=[5, 0, 3])), "embedding_scale": 16}

    def statuses(**changes):
        options = EngineOptions(model=str(TARGET), device="cpu", speculative_config=drafter | changes, max_num_seqs=1)
        return {finding.subject: finding.status for finding in check_model(options, 5)}

    unchecked = statuses(rejection_sample_method="synthetic", synthetic_acceptance_length=4)
    assert unchecked["speculation"] == Status.FAILED
    missing = statuses(num_speculative_tokens=2)
    assert (missing["speculation"], missing["acceptance"]) == (Status.OK, Status.WARNING)


@pytest.mark.parametrize(
    ("token", "trees", "status"),
    [(2, True, Status.OK), (2, False, Status.FAILED), (3, True, Status.FAILED), (4, True, Status.FAILED)],
)
def test_only_a_tree_may_differ_and_only_at_a_near_tie(token, trees, status):
    top = {1: -0.8, 2: -0.9, 3: -3.0}
    assert judge_texts([[Choice(1, top)]], [[Choice(token, top)]], trees).status == status


def test_the_divergence_sees_a_likely_token_that_the_other_list_lacks():
    reference, other = Choice(1, {1: math.log(0.9)}), Choice(2, {2: math.log(0.9), 3: math.log(0.01)})
    assert divergence(reference, other) == pytest.approx(0.9 * math.log(0.9 / 0.01) + 0.1 * math.log(0.1 / 0.99))


def test_the_divergence_counts_the_remainder():
    def choice(*chances):
        return Choice(0, {token: math.log(chance) for token, chance in enumerate(chances)})

    wanted = 0.5 * math.log(0.5 / 0.25) + 0.3 * math.log(0.3 / 0.25) + 0.2 * math.log(0.2 / 0.5)
    assert divergence(choice(0.5, 0.3, 0.1), choice(0.25, 0.25)) == pytest.approx(wanted)


def test_the_31b_as_stored_fits_one_3090_whatever_context_is_served(full_size):
    options = EngineOptions(
        model=str(full_size.target),
        speculative_config={"model": str(full_size.zlab)},
        device="cpu",
        load_format="dummy",
        max_model_len=262_144,
        kv_cache_memory_bytes=8 * 2**30,
        **{**lossy_options.STORED_TARGET, **lossy_options.STORED_DRAFTER, "drafter_head_precision": "int4"},
    )
    model = prepare(options)
    requests = greedy_requests(model, 128)
    plan = _native.plan(precision.sized_for(replace(model.spec, devices=(0,)), requests), 24126 * 2**20)
    assert plan.max_model_len > 128
    assert plan.weight_bytes > 21e9


def test_an_option_whose_logits_overflow_fails_and_is_not_tried_for_ever():
    model = prepare(EngineOptions(model=str(TARGET), device="cpu", max_model_len=256))
    broken = replace(model.spec, target=replace(model.spec.target, embedding_scale=math.nan))
    request = greedy_requests(model, 1)[0]
    with closing(Runner(replace(broken, max_num_batched_tokens=4))) as runner:
        with pytest.raises(Error, match="not finite"):
            led_along(runner, request, [Choice(5, {})])
        # The request fails in its first prefill chunk.
        with pytest.raises(Error, match="not finite"):
            next(events_of(runner, replace(request, prompt_logprobs=0)))


def test_two_failed_replies_do_not_count_as_equal(monkeypatch):
    options = EngineOptions(model=str(TARGET), device="cpu", embedding_precision="int4x2")
    model = prepare(options)
    broken = replace(model.spec, target=replace(model.spec.target, embedding_scale=math.nan))
    monkeypatch.setattr(precision, "prepare", lambda *_, **__: replace(model, spec=broken))
    with pytest.raises(Error, match="not finite"):
        list(precision.check_head(options, 3))


def test_a_small_engine_leaves_room_for_autotuning_s_prompts():
    model = prepare(EngineOptions(model=str(TARGET), device="cpu"))
    spec = replace(model.spec, autotune=replace(model.spec.autotune, long_prompts=((5,) * 3000,)))
    assert precision.sized_for(spec, greedy_requests(model, 4)).max_model_len == 3128


def test_a_head_whose_fast_path_changes_tokens_is_noticed(monkeypatch):
    options = EngineOptions(model=str(TARGET), device="cpu", embedding_precision="int4x2")
    assert [each.status for each in precision.check_head(options, 3)] == [Status.OK]

    def faulty(runner, request):
        return events_of(runner, request if request.top_logprobs else replace(request, allowed_tokens=(9,)))

    monkeypatch.setattr(precision, "events_of", faulty)
    assert [each.status for each in precision.check_head(options, 3)] == [Status.WARNING]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("no folder /srv/ann/m or /srv/anna/m", "no folder ~/m or /srv/anna/m"),
        ("/home/bob/m and /mnt/c/Users/Bob/m, models/home/m", "~/m and ~/m, models/home/m"),
        (f"Bearer s3cr3t-value, hf_{'a' * 34}, 1 card", "Bearer ***, ***, 1 card"),
        ("https://ann:pw@hub.example/f?Signature=x failed", "https://***@hub.example/f?*** failed"),
    ],
)
def test_the_report_keeps_what_is_private(monkeypatch, text, shown):
    monkeypatch.setattr("os.environ", {"HOME": "/srv/ann", "VLLM_API_KEY": "s3cr3t-value", "MAX_TOKENS": "1"})
    assert without_private_parts(text) == shown
