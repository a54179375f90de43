"""After a restart, the disk cache gives the very tokens, logprobs and drafts that a running engine would have."""

import os
import random
import shutil
import signal
import time
from dataclasses import replace

import pytest
from ampflash.specs import DiskCacheSpec
from ampflash.startup.disk_cache import with_identity
from driver import generate, request, running, spec_of
from miniature_cases import drafter_of
from mtp_reference import Mtp
from qwen3_5_models import FULL, LINEAR, qwen3_5
from random_models import random_prompt, save

VOCABULARY = 8  # of the recurrent model: so few tokens that its random drafter is often accepted
SMALL = {"max_model_len": 1024, "kv_cache_memory_bytes": 64 << 20, "enable_prefix_caching": True}
SAMPLED = {"temperature": 1.0, "seed": 1, "trace_drafts": True}


def with_disk(spec, folder, limit_bytes=1 << 30):
    disk = DiskCacheSpec(folder=os.fsencode(folder), limit_bytes=limit_bytes, min_tokens=32)
    return with_identity(replace(spec, disk_cache=disk))


def gemma(miniature, device, **options):
    drafter = drafter_of(miniature, num_speculative_tokens=7)
    return spec_of(miniature / "target-autoround", device, **{"drafter": drafter} | SMALL | options)


def assert_a_restart_changes_nothing(spec, prompt, folder):
    with running(spec) as engine:
        whole = prompt + generate(engine, prompt, 40, **SAMPLED).ids
        turns = [[*whole, 3, 4], [*prompt[:-4], (prompt[-4] + 1) % VOCABULARY, 5]]
        uninterrupted = [generate(engine, turn, 8, **SAMPLED).outcome for turn in turns]
    with running(with_disk(spec, folder)) as engine:
        generate(engine, prompt, 40, **SAMPLED)
    for number, (turn, expected) in enumerate(zip(turns, uninterrupted, strict=True)):
        with running(with_disk(spec, shutil.copytree(folder, f"{folder}-{number}"))) as engine:
            assert generate(engine, turn, 8, **SAMPLED).outcome == expected
            assert engine.stats().disk.loaded_tokens == expected[0] >= len(prompt) - 4


@pytest.mark.parametrize("options", [{}, {"ranks": 2, "kv_cache_dtype": "int4_per_token_head"}], ids=["bf16", "int4"])
def test_windows_and_a_drafters_pages_outlast_a_restart(miniature, expected, device, options, tmp_path):
    prompt = expected["recall-500"]["prompt_token_ids"][:300]
    assert_a_restart_changes_nothing(gemma(miniature, device, **options), prompt, tmp_path / "cache")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_recurrent_state_outlasts_a_restart(device, ranks, tmp_path):
    model = qwen3_5(layer_types=[LINEAR, FULL], linear_num_value_heads=8, vocab_size=VOCABULARY)
    folder = Mtp(model.model).add_to(save(model, tmp_path / "target"))
    spec = spec_of(folder, device, drafter={"method": "mtp", "num_speculative_tokens": 3}, ranks=ranks, **SMALL)
    assert_a_restart_changes_nothing(spec, random_prompt(100, VOCABULARY, seed=0), tmp_path / "cache")


def test_an_empty_folder_gives_no_prefix_even_with_no_minimum_length(miniature, tmp_path):
    spec = with_disk(gemma(miniature, "cpu"), tmp_path)
    with running(replace(spec, disk_cache=replace(spec.disk_cache, min_tokens=0))) as engine:
        assert generate(engine, range(300, 305), 1).events[0].cached_tokens == 0


def test_only_the_same_weights_and_arithmetic_reuse_a_prefix(miniature, tmp_path):
    copy = shutil.copytree(miniature, tmp_path / "miniature")

    def cached(**options):
        options = {"decode_arithmetic": "bf16", "prefill_arithmetic": "bf16"} | options
        with running(with_disk(gemma(copy, "cpu", **options), tmp_path / "cache")) as engine:
            return generate(engine, range(300, 350), 1).events[0].cached_tokens

    assert cached() == 0
    assert cached(max_model_len=512, max_num_seqs=2, kv_cache_memory_bytes=32 << 20, swap_space=0) == 49
    assert cached(enable_sleep_mode=True) == 49
    assert cached(prefill_arithmetic="int8") == 0
    assert cached(kv_cache_dtype="fp8") == 0
    assert cached(hf_overrides={"text_config": {"rms_norm_eps": 1e-5}}) == 0
    assert cached() == 49
    # Other weights of the same size, copied in with the old modification time, as `cp -p` may do.
    for model in ("target-autoround", "drafter-zlab"):
        weights = min((copy / model).glob("*.safetensors"))
        before = weights.stat()
        content = bytearray(weights.read_bytes())
        content[-2] ^= 1
        weights.chmod(0o600)
        weights.write_bytes(content)
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert cached() == 0


def test_a_reset_just_before_closing_still_deletes_the_files(miniature, tmp_path):
    with running(with_disk(gemma(miniature, "cpu"), tmp_path)) as engine:
        generate(engine, range(300, 350), 1)
        while engine.stats().disk.busy:
            time.sleep(0.001)
        assert any(tmp_path.glob("*/*.prefix"))
        # A prefill step keeps the engine's thread busy, so that it finds the reset and the closing together.
        engine.submit(request(range(300, 900), 1, cache_salt="other"))
        time.sleep(0.02)
        engine.cancel(0)
        engine.forget_prefixes()
    assert not any(tmp_path.glob("*/*"))


@pytest.mark.heavy
def test_two_hundred_kills_never_change_a_token(miniature, expected, tmp_path, monkeypatch):
    """Each killed process starts from what earlier ones left, with some files damaged, and checks its own replies."""
    monkeypatch.setenv("AMPFLASH_TEST_DEFERRED_CPU", "0")
    spec = replace(gemma(miniature, "cpu", decode_arithmetic="bf16", prefill_arithmetic="bf16"), threads=1)
    story = expected["recall-500"]["prompt_token_ids"]
    draw, folder = random.Random(0), tmp_path / "cache"

    # Every conversation has two turns. They run in order, so a second turn always resumes at the first one's end.
    def converse(engine, number):
        first = story[number : number + 80 + 4 * number]
        generate(engine, first, 1, cache_salt=str(number))
        return generate(engine, [*first, 300, 301], 6, cache_salt=str(number)).ids

    with running(spec) as engine:
        began = time.monotonic()
        right = [converse(engine, number) for number in range(12)]
        seconds_each = (time.monotonic() - began) / 12
    loads = 0
    for kill in range(200):
        reports, reporter = os.pipe()
        if (child := os.fork()) == 0:
            try:
                with running(with_disk(spec, folder, 24 << 20)) as engine:
                    while converse(engine, number := draw.randrange(12)) == right[number]:
                        os.write(reporter, b"1" if engine.stats().disk.loaded_tokens else b"0")
            finally:
                os._exit(1)
        os.close(reporter)
        # Most kills come after a conversation or two. The others hit the start, or the first conversation.
        loads += b"1" in [os.read(reports, 1) for _ in range(draw.randrange(3))]
        time.sleep(draw.uniform(0, 2 * seconds_each))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL, f"kill {kill}"
        os.close(reports)
        if kill % 4 == 0 and (files := sorted(folder.glob("*/*"))):
            content = (victim := draw.choice(files)).read_bytes()
            cut = draw.randrange(len(content) + 1)
            victim.write_bytes(draw.choice([content[:cut], content[:cut] + draw.randbytes(len(content) - cut)]))
    assert loads > 20
