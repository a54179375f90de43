"""Sleep and wake as a user meets them: vLLM's routes, the idle timer, and `LLM.sleep`."""

import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import pytest
from ampflash import LLM, RequestError, SamplingParams, SleepError, StartupError, _native
from ampflash.engine import host_memory
from harness import CASES, TARGET, Server, device_flags, eventually, user

CASE = CASES["recall-500"]
GREEDY = SamplingParams(temperature=0, max_tokens=4)
LONG = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
ENDLESS = SamplingParams(temperature=0, max_tokens=2000, ignore_eos=True)
GENERATING = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": {"messages": user("Hi"), "max_tokens": 1, "stream": True},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": {"messages": user("Hi"), "max_tokens": 1},
}


def is_sleeping(server):
    return server.http.get("/is_sleeping").json()["is_sleeping"]


def sleep_states(server):
    names = ("awake", "weights_offloaded", "discard_all")
    return [name for name in names if server.metric("engine_sleep_state", sleep_state=name)]


def complete(server):
    body = {"prompt": CASE["prompt_token_ids"][:100], "max_tokens": 4, "temperature": 0}
    answer = server.http.post("/v1/completions", json=body).raise_for_status().json()
    return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_vllms_routes(device):
    flags = ("--api-key", "secret", "--shutdown-timeout", 600)
    with Server(TARGET, *device_flags(device), "--enable-sleep-mode", *flags) as server:
        http = server.http
        for method, path in (("POST", "/sleep"), ("POST", "/wake_up"), ("GET", "/is_sleeping")):
            assert http.request(method, path).status_code == 401
        http.headers["Authorization"] = "Bearer secret"
        for query in ("/sleep?level=3", "/sleep?level=one", "/sleep?mode=later", "/wake_up?tags=all"):
            assert http.post(query).status_code == 400
        assert http.post("/wake_up").json() == {"status": "awake", "tags": None}
        assert (is_sleeping(server), sleep_states(server)) == (False, ["awake"])
        text, _ = complete(server)

        assert http.post("/sleep").json() == {"status": "sleeping", "level": 1}
        assert (is_sleeping(server), sleep_states(server)) == (True, ["weights_offloaded"])
        assert http.get("/health").status_code == 200
        for path, body in GENERATING.items():
            refusal = http.post(path, json=body)
            assert (refusal.status_code, "/wake_up" in refusal.json()["error"]["message"]) == (503, True)
        assert http.post("/wake_up").json()["status"] == "awake"
        assert complete(server) == (text, 99)

        assert http.post("/sleep", json={"level": 2}).json()["level"] == 2  # as llama-swap's vllm-wrapper asks
        assert sleep_states(server) == ["discard_all"]
        assert http.post("/wake_up?tags=weights").json() == {"status": "sleeping", "tags": ["weights"]}
        assert http.post("/wake_up?tags=kv_cache").json() == {"status": "awake", "tags": ["kv_cache"]}
        assert complete(server) == (text, 99)

        # SIGTERM does not wait for a request that sleep has paused.
        endless = {"prompt": "Hi", "n": 32, "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with http.stream("POST", "/v1/completions", json=endless) as response:
            next(lines := response.iter_lines())
            http.post("/sleep?level=2&mode=keep").raise_for_status()
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(30) == 0
            assert "shut down" in "".join(lines)


def test_sleeping_needs_the_flag(server):
    refusal = server.http.post("/sleep")
    assert (refusal.status_code, "--enable-sleep-mode" in refusal.text) == (400, True)
    assert not is_sleeping(server)


def test_an_idle_server_sleeps_and_the_next_request_wakes_it_if_it_can(device):
    ranks = ["-tp", 2, *(["--devices", "0,0"] if device == "cuda" else [])]
    with Server(TARGET, *device_flags(device), *ranks, "--sleep-idle-seconds", 0.1) as server:
        text, _ = complete(server)

        def sleeps_despite_other_requests():
            for path in ("/health", "/metrics", "/v1/models"):
                server.http.get(path).raise_for_status()
            server.http.post("/tokenize", json={"prompt": "Hi"}).raise_for_status()
            return is_sleeping(server)

        for path, body in GENERATING.items():
            eventually(sleeps_despite_other_requests)
            assert server.http.post(path, json=body).status_code == 200
        eventually(sleeps_despite_other_requests)
        assert sleeps_despite_other_requests()

        if device == "cpu":
            # Leave room for only one of the two ranks' 256 MiB caches.
            before, limits = server.mebibytes("VmData"), resource.prlimit(server.process.pid, resource.RLIMIT_DATA)
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (int((before + 400) * 2**20), limits[1]))
            for path, body in GENERATING.items():
                refusal = server.http.post(path, json=body)
                assert (refusal.status_code, "another program holds" in refusal.text) == (503, True)
            assert sleeps_despite_other_requests()
            assert server.mebibytes("VmData") < before + 200
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, limits)
        assert complete(server) == (text, 99)


@pytest.fixture
def llm(device):
    with LLM(TARGET, device=device, kv_cache_memory_bytes=2**26, enable_sleep_mode=True) as llm:
        yield llm


def test_the_modes_abort_await_or_keep_a_running_request(llm):
    wanted = llm.generate("Hi", LONG)[0].outputs[0].token_ids

    def started(params):
        stream = llm.stream("Hi", params)
        return [next(stream).token_id], stream

    _, stream = started(ENDLESS)
    llm.sleep()
    with pytest.raises(SleepError, match="aborted"):
        list(stream)
    with pytest.raises(SleepError, match="wake_up"):
        llm.generate("Hi", GREEDY)
    assert llm.wake_up()

    first, stream = started(LONG)
    llm.sleep(2, "wait")
    assert first + [delta.token_id for delta in stream] == wanted
    assert llm.wake_up()

    first, stream = started(LONG)
    llm.sleep(mode="keep")
    assert llm.wake_up()
    assert first + [delta.token_id for delta in stream] == wanted


def test_a_kept_request_is_not_taken_for_a_hang(llm, monkeypatch):
    stream = llm.stream("Hi", ENDLESS)
    next(stream)
    llm.sleep(0, "keep")
    with monkeypatch.context() as patch:
        patch.setattr(llm._generator.runner, "_stall_seconds", 0)
        time.sleep(0.2)
    assert not llm.wake_up(["weights"])
    assert llm.wake_up(["scheduling"])
    stream.close()
    assert len(llm.generate("Hi", GREEDY)[0].outputs[0].token_ids) > 0


def test_requests_that_race_with_sleep_finish_or_are_refused(device):
    with LLM(
        TARGET, device=device, kv_cache_memory_bytes=2**26, sleep_idle_seconds=1e-3, max_num_batched_tokens=128
    ) as llm:
        wanted, done = llm.generate("Hi", GREEDY)[0].outputs[0].token_ids, threading.Event()

        def ask(pause):
            while not done.wait(pause):
                with suppress(SleepError):
                    assert llm.generate("Hi", GREEDY)[0].outputs[0].token_ids == wanted

        with ThreadPoolExecutor() as pool:
            askers = [pool.submit(ask, pause) for pause in (0.03, 0.07, 0.11)]
            try:
                for level, mode in product((0, 1, 2), ("abort", "wait", "keep")):
                    time.sleep(0.06)
                    llm.sleep(level, mode)
                    llm.wake_up()
            finally:
                done.set()
        for asker in askers:
            asker.result()
        assert llm.generate("Hi", GREEDY)[0].outputs[0].token_ids == wanted


def test_waking_recovers_from_an_interrupted_sleep(llm, monkeypatch):
    sleep = _native.Engine.sleep

    def interrupted(*arguments):
        sleep(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(_native.Engine, "sleep", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.sleep()
    with pytest.raises(SleepError, match="wake_up"):
        llm.generate("Hi", GREEDY)
    assert llm.wake_up()
    assert llm.generate("Hi", GREEDY)[0].outputs[0].token_ids


def test_a_host_without_memory_refuses_and_stays_awake(llm, monkeypatch):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 2**20)
    with pytest.raises(SleepError, match=r"cannot sleep, because that needs .* of host memory"):
        llm.sleep()
    assert llm.generate("Hi", GREEDY)[0].outputs[0].token_ids
    with pytest.raises(RequestError, match="level"):
        llm.sleep(1.0)


@pytest.mark.parametrize("seconds", [0, -2, float("nan")])
def test_a_bad_idle_time_is_refused(seconds):
    with pytest.raises(StartupError, match="--sleep-idle-seconds must be"):
        LLM(TARGET, sleep_idle_seconds=seconds)


def test_an_idle_level_needs_an_idle_time():
    with pytest.raises(StartupError, match="--sleep-idle-level has no effect alone"):
        LLM(TARGET, sleep_idle_level=2)
