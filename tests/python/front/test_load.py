"""The server, over real sockets, under clients that are heavy, many, slow or gone."""

import http.client
import json
import re
import signal
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest
from harness import TARGET, Server, eventually, user
from strained_server import BAD_LOGITS, CRASH, FILES, SILENCE

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SMALL = {"messages": user("Hi"), "max_tokens": 1}
WIDE = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 20}


def strained():
    return Server(TARGET, "--device", "cpu", module=["strained_server", "serve"], cwd=Path(__file__).parent)


@pytest.fixture(scope="module")
def server():
    with strained() as server:
        yield server


def connect(server):
    url = httpx.URL(server.url)
    connection = http.client.HTTPConnection(url.host, url.port, timeout=60)
    connection.connect()
    return connection


def send(server, path, body):
    """Sends a request, and leaves its response unread."""
    connection = connect(server)
    connection.request("POST", path, json.dumps(body))
    return connection


def events_in(data):
    return [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: {")]


def test_preparation_that_never_ends_holds_up_neither_small_requests_nor_ctrl_c():
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    heavy = [
        SMALL | {"user": "hold", "padding": "x" * 60_000},
        SMALL | {"user": "hold", "messages": user(image)},
        SMALL | {"structured_outputs": {"regex": "hold"}},
    ]
    with strained() as server, ExitStack() as stack:
        waiting = [stack.enter_context(closing(send(server, CHAT, body))) for body in heavy * 12]
        # Every thread of three pools is held: two for large texts, four for images and four for grammars.
        eventually(lambda: server.log.count("Holding a request") == 2 + 4 + 4)
        assert server.http.post(CHAT, json=SMALL).status_code == 200
        server.process.send_signal(signal.SIGINT)
        assert {connection.getresponse().status for connection in waiting} == {503}
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("stream", [True, False])
def test_an_unread_response_stays_out_of_memory_and_arrives_whole(server, stream):
    replies, tokens = 32, 400  # 20 MiB of JSON, and several times that as Python objects
    server.http.post(CHAT, json=WIDE | {"max_tokens": 1, "stream": stream})
    peak, finished = server.mebibytes("VmHWM"), server.metric("request_success_total")
    with closing(send(server, CHAT, WIDE | {"n": replies, "max_tokens": tokens, "stream": stream})) as connection:
        eventually(lambda: server.metric("request_success_total") == finished + replies, seconds=120)
        data = connection.getresponse().read()
    assert server.mebibytes("VmHWM") - peak < 16
    logprobs = [[] for _ in range(replies)]
    for choice in (
        choice for part in (events_in(data) if stream else [json.loads(data)]) for choice in part["choices"]
    ):
        entries = choice["logprobs"]["content"] if choice["logprobs"] else []
        assert all(len(entry["top_logprobs"]) == 20 for entry in entries)
        logprobs[choice["index"]] += (entry["logprob"] for entry in entries)
    assert logprobs == [[-n for n in range(tokens)]] * replies


def test_an_unread_stream_past_the_limit_ends_with_an_error(server):
    body = WIDE | {"n": 128, "max_tokens": 4000, "stream": True}
    before = server.metric("generation_tokens_total")
    with closing(send(server, CHAT, body)) as connection:
        server.wait_for_log("GiB are unread", seconds=120)
        data = connection.getresponse().read()
    assert "GiB are unread" in events_in(data)[-1]["error"]["message"]
    assert data.endswith(b"data: [DONE]\n\n")
    assert server.metric("generation_tokens_total") - before < 128 * 4000 / 10


@pytest.mark.parametrize("part", [[], '[{"\\'])
def test_a_body_may_hold_a_million_parts_whatever_its_strings_spell(server, part):
    # The rest of the body has five strings, lists and objects.
    for count, status in ((2**20 - 5, 200), (2**20 - 4, 413)):
        assert server.http.post("/detokenize", json={"tokens": [5], "other": [part] * count}).status_code == status


def test_requests_that_arrive_together_cannot_pass_the_cap_on_replies(server):
    body = {"prompt": ["Hi"] * 8, "n": 128, "stream": True, "presence_penalty": SILENCE}
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(send(server, COMPLETIONS, body))) for _ in range(12)]
        answers = [stack.enter_context(connection.getresponse()) for connection in connections]
        assert Counter(answer.status for answer in answers) == {200: 4, 429: 8}
    eventually(lambda: server.http.post(CHAT, json=SMALL).status_code == 200)


def test_more_clients_than_open_files_are_served_or_told_to_come_back(server):
    assert re.search(rf"Max open files +{FILES} +{FILES}", Path(f"/proc/{server.process.pid}/limits").read_text())
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(connect(server))) for _ in range(2 * FILES)]
        for connection in connections:
            connection.request("POST", CHAT, json.dumps(SMALL))
        assert {connection.getresponse().status for connection in connections} == {200, 429}
        assert httpx.get(f"{server.url}/health", trust_env=False).status_code == 200
    assert server.log.count("for want of open files") == 1
    eventually(lambda: server.http.post(CHAT, json=SMALL).status_code == 200)


@pytest.mark.parametrize("answered", [False, True])
def test_idle_connections_make_room_for_a_request(server, answered):
    with ExitStack() as stack:
        for _ in range(FILES):
            connection = stack.enter_context(closing(connect(server)))
            if answered:
                connection.request("GET", "/health")
                connection.getresponse().read()
        eventually(lambda: httpx.post(server.url + CHAT, json=SMALL, trust_env=False, timeout=30).status_code == 200)


def test_a_fault_of_the_server_in_one_reply_is_a_500_for_that_request_alone(server):
    answer = server.http.post(CHAT, json=SMALL | {"presence_penalty": BAD_LOGITS})
    assert (answer.status_code, answer.json()["error"]["message"]) == (
        500,
        "The reply failed: the logits are not finite.",
    )
    assert server.http.post(CHAT, json=SMALL).status_code == 200


def test_any_exception_among_the_engines_events_fails_the_requests_and_the_process():
    server = strained().__enter__()  # no `with`: its exit would fail on the expected traceback in the log
    try:
        with closing(send(server, CHAT, SMALL | {"presence_penalty": SILENCE, "stream": True})) as connection:
            waiting = connection.getresponse()
            assert server.http.post(CHAT, json=SMALL | {"presence_penalty": CRASH}).status_code == 503
            assert "no room for events" in events_in(waiting.read())[-1]["error"]["message"]
        assert server.process.wait(30) == 1
    finally:
        server.process.kill()
        server.http.close()
