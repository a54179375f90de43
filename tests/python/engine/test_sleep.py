"""An engine that has slept continues bit for bit as one that has not.

On the CPU too, sleep unmaps the device memory. So whatever waking fails to restore is zeros, and any use of it during
sleep crashes.
"""

import ctypes
import os
import shutil
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import pytest
from ampflash import _native
from ampflash.specs import DiskCacheSpec
from driver import Reply, generate, request, running, spec_of

MINIATURE = Path(__file__).parents[2] / "miniature"
GGUF = Path(__file__).parents[2] / "gguf"
PLENTY = 2**40
GEMMA = MINIATURE / "target-autoround"
CHAIN = {"num_speculative_tokens": 4}
SETUPS = {
    "dflash": (GEMMA, {"drafter": {"model": str(MINIATURE / "drafter-zlab"), **CHAIN}}),
    "assistant on two ranks": (
        GEMMA,
        {"drafter": {"model": str(MINIATURE / "drafter-assistant"), **CHAIN}, "ranks": 2, "kv_cache_dtype": "fp8"},
    ),
    "recurrent with MTP": (
        GGUF / "qwen3_5-Q4_K_M.gguf",
        {"drafter": {"method": "mtp", "model": str(GGUF / "mtp-qwen3_5.gguf"), **CHAIN}},
    ),
    "experts on two ranks": (GGUF / "gemma4-experts-Q4_K_M.gguf", {"ranks": 2}),
}


def sleepy(model, device, **options):
    options = {"enable_prefix_caching": True, "max_model_len": 256, "max_num_seqs": 4} | options
    return spec_of(model, device, enable_sleep_mode=True, **options)


def text(length, seed=0):
    return [10 + (7 * seed + index * index) % 50 for index in range(length)]


def second_turn(engine, between, salt):
    generate(engine, text(70), 4, cache_salt=salt)
    between()
    return generate(engine, text(80), 6, cache_salt=salt, trace_drafts=True).outcome


def between_naps(engine, asked):
    """Runs a request, and sleeps as often as possible meanwhile, at levels 1 and 2 in turn."""
    engine.sleep(1, PLENTY)
    engine.submit(asked)
    assert not engine.drain(0.05)
    reply, levels = Reply(), cycle((2, 1))
    while not reply.finish:
        engine.wake_up()
        engine.sleep(next(levels), PLENTY)
        reply.events += engine.drain(0)
    return reply


def nap(engine, level, host_bytes=PLENTY):
    report = engine.sleep(level, host_bytes)
    engine.wake_up()
    return report


@pytest.mark.parametrize(("model", "options"), SETUPS.values(), ids=SETUPS)
def test_the_next_turn_reuses_its_prefix_after_each_level(device, model, options):
    with running(sleepy(model, device, **options)) as engine:
        wanted = second_turn(engine, lambda: None, "awake")
        assert wanted[0] >= 70
        for level in (1, 2):
            assert second_turn(engine, lambda level=level: nap(engine, level), str(level)) == wanted


@pytest.mark.parametrize("name", ["dflash", "recurrent with MTP"])
def test_a_running_request_continues_after_each_sleep(device, name):
    model, options = SETUPS[name]
    with running(sleepy(model, device, max_num_batched_tokens=32, **options)) as engine:
        wanted = generate(engine, text(40), 10, cache_salt="awake")
        assert between_naps(engine, request(text(40), 10)).exact == wanted.exact


def test_a_prompt_with_images_continues_after_each_sleep(tmp_path, device):
    from random_models import save
    from seeing_model import picture, prompt_with, seeing_gemma

    options = {"enable_prefix_caching": False, "max_model_len": None, "max_num_batched_tokens": 32}
    spec = sleepy(save(seeing_gemma(), tmp_path), device, **options)
    prompt, images = prompt_with(spec, 20, picture(90, 60), 20, picture(60, 90), 5)
    with running(spec) as engine:
        wanted = generate(engine, prompt, 2, images=images).exact
        nap(engine, 2)
        assert between_naps(engine, request(prompt, 2, images=images)).exact == wanted


def test_a_small_host_loses_the_weights_first_and_then_prefixes(device):
    with running(sleepy(GEMMA, device, max_model_len=1024)) as engine:
        bare = nap(engine, 2).host_bytes
        generate(engine, text(70), 1)
        wanted = generate(engine, text(70), 4).outcome
        whole = nap(engine, 1)
        assert (whole.level, whole.evicted_bytes) == (1, 0)
        assert whole.freed_bytes >= engine.plan.weight_bytes + engine.plan.cache_bytes

        dropped = nap(engine, 1, whole.host_bytes - 1)
        assert (dropped.level, dropped.evicted_bytes) == (2, 0)
        assert bare < dropped.host_bytes <= whole.host_bytes - engine.plan.weight_bytes
        with pytest.raises(_native.SleepError, match="of host memory"):
            engine.sleep(1, bare - 1)
        assert generate(engine, text(70), 4).outcome == wanted

        evicting = nap(engine, 1, bare)
        assert evicting.host_bytes == bare
        assert evicting.evicted_bytes >= dropped.host_bytes - bare
        assert generate(engine, text(70), 1).events[0].cached_tokens == 0


def test_a_deeper_sleep_frees_the_weights_copy(device):
    with running(sleepy(GEMMA, device)) as engine:
        wanted = generate(engine, text(9), 4).exact
        paused, light, deep, still_deep = (engine.sleep(level, PLENTY) for level in (0, 1, 2, 1))
        assert paused.freed_bytes == 0
        assert (light.level, deep.level, still_deep.level) == (1, 2, 2)
        assert deep.host_bytes <= light.host_bytes - engine.plan.weight_bytes
        engine.wake_up()
        assert generate(engine, text(9), 4).exact == wanted


def test_changed_files_never_give_other_weights(tmp_path, device):
    file = shutil.copytree(GEMMA, tmp_path / "model", copy_function=shutil.copyfile) / "model.safetensors"
    original, status = file.read_bytes(), file.stat()
    with running(sleepy(file.parent, device)) as engine:
        wanted = generate(engine, text(9), 4).exact
        engine.sleep(2, PLENTY)
        file.write_bytes(bytes(len(original)))
        with pytest.raises(_native.SleepError, match=f"cannot be loaded again: {file} changed"):
            engine.wake_up()
        file.write_bytes(original)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        engine.wake_up()

        # The only good copy is now in memory, so it is not dropped.
        os.utime(file)
        assert nap(engine, 2).level == 1
        assert generate(engine, text(9), 4).exact == wanted

        # A deleted file stays readable through the engine's open descriptor.
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        file.unlink()
        assert nap(engine, 2).level == 2
        assert generate(engine, text(9), 4).exact == wanted


def test_sleep_writes_the_disk_cache_and_then_leaves_it_alone(tmp_path, device):
    # With no allowance for writing, only a flush writes.
    disk = DiskCacheSpec(folder=os.fsencode(tmp_path), limit_bytes=2**30, min_tokens=32, bytes_per_hour=0)
    model, options = SETUPS["recurrent with MTP"]
    spec = replace(sleepy(model, device, **options), disk_cache=disk)
    with running(spec) as engine:
        wanted = second_turn(engine, lambda: None, "awake")
        generate(engine, text(70), 4)
        engine.submit(request(text(60, seed=1), 150))
        engine.drain(60)
        engine.sleep(2, PLENTY)
        engine.cancel(0)  # this caches a prefix that closing must not try to write
        engine.sleep(2, PLENTY)
    with running(spec) as engine:
        assert generate(engine, text(80), 6, trace_drafts=True).outcome == wanted


def test_sleep_needs_its_mode_and_an_open_engine():
    spec = sleepy(GEMMA, "cpu")
    with running(replace(spec, sleep_mode=False)) as engine, pytest.raises(_native.SleepError, match="sleep-mode"):
        engine.sleep(1, PLENTY)
    with running(spec) as engine:
        engine.sleep(1, PLENTY)
        engine.submit(request(text(9), 4))
    with pytest.raises(_native.Error, match="closed"):
        engine.wake_up()


@pytest.mark.parametrize("ranks", [1, 2])
def test_waking_waits_until_the_card_has_room(device, ranks, monkeypatch):
    """The card is treated as an RTX 3090, so that other tests can still use the rest of a larger one."""
    if device == "cpu":
        pytest.skip("tests/python/front/test_sleep_routes.py takes the host's memory")
    driver, taken = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    with running(sleepy(GEMMA, device, ranks=ranks)) as engine:
        wanted = second_turn(engine, lambda: None, "awake")

        def fail_to_wake():
            engine.sleep(1, PLENTY)
            free = _native.free_bytes(0)  # this also gives the thread a CUDA context
            with monkeypatch.context() as patch:
                patch.setenv("AMPFLASH_EMULATE_RTX_3090", "1")
                size = min(free - 2**26, _native.free_bytes(0) + 2**32)
                assert driver.cuMemAlloc_v2(ctypes.byref(taken), ctypes.c_size_t(size)) == 0
                try:
                    with pytest.raises(_native.SleepError, match=r"another program holds .* [MG]iB free"):
                        engine.wake_up()
                finally:
                    driver.cuMemFree_v2(taken)
            engine.wake_up()

        assert second_turn(engine, fail_to_wake, "asleep") == wanted
