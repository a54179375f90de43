"""`ampflash chat`, through pipes and in a real terminal."""

import json
import os
import pty
import re
import select
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import TARGET, counting, device_flags, environment, eventually

COMMAND = [sys.executable, "-m", "ampflash", "chat"]
HOSTILE = "a\x1b]0;title\x07b\x9b2J\rc\u202e\u2028d\x08\n\te"
SHOWN = "a\\x1b]0;title\\x07b\\x9b2Jc\\u202e\u2028d\\x08\n\te"


def chat(*arguments, piped=b"", env=None):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], input=piped, capture_output=True, timeout=60, env=environment(env)
    )
    return result.returncode, result.stdout.decode(), result.stderr.decode()


class Terminal:
    """`ampflash chat` in a pseudo-terminal, which turns Ctrl-C into a signal as a real one does."""

    def __init__(self, *arguments):
        self._keyboard, inside = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "--wait", *COMMAND, *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), inside),
            env=environment({"TERM": "xterm", "NO_COLOR": "", "INPUTRC": os.devnull}),
        )
        os.close(inside)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)

    def type(self, keys, until="\n> "):
        """Types `keys`, and returns the output up to `until` without the terminal's mode-setting sequences."""
        os.write(self._keyboard, keys.encode())
        while until.encode() not in (shown := re.sub(rb"\x1b\[\?\d+[hl]|\r", b"", self._unread)):
            assert select.select([self._keyboard], [], [], 60)[0], shown
            self._unread += os.read(self._keyboard, 4096)
        before, _, self._unread = shown.partition(until.encode())
        return before.decode()

    def leave(self, keys):
        os.write(self._keyboard, keys.encode())
        return self.process.wait(30)


class Scripted(BaseHTTPRequestHandler):
    """A fake server that chooses its answer by the last message's text, and records the requests."""

    def do_GET(self):
        self.send(200, b'{"data": [{"id": "fake"}]}' if self.path == "/v1/models" else b"<html>")

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        question = request["messages"][-1]["content"]
        if question in ("refuse", "key"):
            return self.send(400 if question == "refuse" else 401, json.dumps({"error": {"message": HOSTILE}}).encode())
        if question == "overflow":
            return self.send(400, b'{"error": {"message": "Too long.", "param": "input_tokens"}}')
        self.send(200, b"")
        for field in ("reasoning", "content"):
            for character in HOSTILE if question == "hostile" else f"{field}.":
                chunk = json.dumps({"choices": [{"delta": {field: character}}]}, ensure_ascii=False)
                self.wfile.write(f"data: {chunk}\n\n".encode())
        if question == "endless":
            self.rfile.read()
            self.server.client_left.set()
        elif question != "break":
            self.wfile.write(b"data: [DONE]\n\n")
        return None

    def send(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.requests, server.client_left = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_piped_input_gets_the_answer_alone_on_standard_output(server):
    flags = ["--url", f"{server.url}/v1", "--temperature", 0]
    status, answer, rest = chat(*flags, "--thinking", piped=b"Count from 3 to 20.\n")
    assert (status, answer) == (0, f"{counting(3, 20)}\n")
    assert re.fullmatch(r"Reasoning: [^\x1b]+\n\n", rest)
    status, answer, rest = chat(*flags, "--model-name", "alias", "--max-tokens", 5, "-q", "Count from 3 to 20.")
    assert (status, rest) == (0, "Cut off at the length limit.\n")
    assert answer.startswith("3, 4")
    assert "20" not in answer


def test_a_model_needs_no_server_and_outlives_ctrl_c(device):
    with Terminal(TARGET, *device_flags(device), "--temperature", 0) as terminal:
        terminal.type("")
        terminal.type("Count from 100 to 299.\n", until="101, ")
        assert "Traceback" not in terminal.type("\x03", until="Stopped.") + terminal.type("")
        terminal.type("/clear\n")
        assert re.search(rf"{counting(3, 9)}\n.*\d+ tokens, [\d.]+ a second", terminal.type("Count from 3 to 9.\n"))
        assert terminal.leave("\x04") == 0


def test_a_conversation_in_a_terminal(scripted):
    with Terminal("--url", scripted.url, "--system-prompt", "Be brief.", "--api-key", "k") as terminal:
        assert "Talking to fake." in terminal.type("")
        shown = terminal.type("endless\n", until="content.")
        assert "".join(re.findall(r"\x1b\[2m(.*?)\x1b\[0m", shown, re.DOTALL)) == "Reasoning: reasoning.\n\n"
        terminal.type("\x03")
        eventually(scripted.client_left.is_set)
        refused = terminal.type("refuse\n")
        assert "status 400" in refused
        assert "/clear" not in refused
        assert "Too long. /clear starts anew." in terminal.type("overflow\n")
        terminal.type("two\\\n", until="\n  ")
        terminal.type("lines\n")
        terminal.type("/clear\n")
        terminal.type("anew\n")
        assert terminal.leave("/exit\n") == 0
    assert [[message["content"] for message in request["messages"]] for request in scripted.requests[3:]] == [
        ["Be brief.", "endless", "content.", "two\nlines"],
        ["Be brief.", "anew"],
    ]
    assert scripted.requests[0]["key"] == "Bearer k"


def test_a_model_s_control_sequences_are_spelt_out(scripted):
    assert chat("--url", scripted.url, "-q", "hostile") == (0, f"{SHOWN}\n", f"Reasoning: {SHOWN}\n\n")


def test_piped_lines_are_one_message_whatever_their_bytes(scripted):
    assert chat("--url", scripted.url, piped=b"/exit\n\xff \xc3\xa9\n", env={"VLLM_API_KEY": "k"})[0] == 0
    (request,) = scripted.requests
    assert (request["messages"], request["key"]) == ([{"role": "user", "content": "/exit\n\ufffd é"}], "Bearer k")


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["-q", "refuse"], 1, f"status 400. {SHOWN}"),
        (["-q", "key"], 1, "Pass --api-key"),
        (["-q", "break"], 1, "ended the reply early"),
        (["-q", "a", "--api-key", "a\nb"], 1, "characters that a header cannot hold"),
        (["-q", "a", "--url", "{url}/other"], 1, "does not speak OpenAI's API"),
        (["-q", "a", "--url", "{closed}"], 1, "cannot be reached"),
        (["-q", "a", "--url", "nonsense"], 1, "--url must be an address"),
        (["-q", "a", "--url", "http://xn--/"], 1, "--url must be an address"),
        (["-q", "a", "-tp", "2"], 2, "--tensor-parallel-size is for loading a model"),
        (["-q", "a", "model"], 2, "--url is for talking to a server"),
        ([], 2, "the message is empty"),
    ],
)
def test_what_goes_wrong_is_one_message(scripted, arguments, status, said):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        places = {"url": scripted.url, "closed": f"http://127.0.0.1:{unused.getsockname()[1]}"}
        found, _, errors = chat("--url", scripted.url, *(word.format(**places) for word in arguments))
    assert (found, said in errors, "Traceback" in errors) == (status, True, False), errors
