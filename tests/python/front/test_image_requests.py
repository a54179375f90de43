"""Images through the three APIs, and from a host that the test serves itself."""

import base64
import http.server
import json
import shutil
import threading

import pytest
import transformers
from ampflash import LLM, RequestError, SamplingParams
from ampflash.options import EngineOptions
from ampflash.startup.prepare import prepare
from harness import Server, device_flags, user
from pictures import asking, data_url, png, seeing_checkpoint
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing_checkpoint(tmp_path_factory.mktemp("seeing"))


class Pictures(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        port = self.server.server_port
        moves = {"/moved": "/red.png", "/away": f"http://localhost:{port}/secret", "/loop": "/loop"}
        self.send_response(302 if self.path in moves else 404 if self.path == "/gone" else 200)
        self.send_header("Location", moves.get(self.path, ""))
        self.end_headers()
        self.wfile.write(bytes(33 * 2**20) if self.path == "/huge" else png("red"))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as server:
        server.paths = []
        server.handle_error = lambda *_: None  # a client that has read enough hangs up
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def server(folder, device):
    flags = ["--allowed-media-domains", "127.0.0.1", "--limit-mm-per-prompt", '{"image": 2, "audio": 0}']
    with Server(folder, *flags, *device_flags(device), "--served-model-name", "m", env={"NO_PROXY": "*"}) as server:
        yield server


def chat(server, messages, **fields):
    body = {"model": "m", "messages": messages, "max_tokens": 6, "temperature": 0, "logprobs": True} | fields
    return server.http.post("/v1/chat/completions", json=body)


def first_logprob(response):
    return response.json()["choices"][0]["logprobs"]["content"][0]["logprob"]


def test_images_become_their_tokens_in_place(server):
    messages = asking(data_url("red"), data_url("red", (300, 100)))
    text = server.http.post("/tokenize", json={"messages": user("What is this?")}).json()["tokens"]
    tokens = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert tokens == [*text[:4], 4096, *[4097] * 64, 4098, 4096, *[4097] * 56, 4098, *text[4:]]
    assert chat(server, messages).json()["usage"]["prompt_tokens"] == len(tokens)


def test_text_parts_keep_their_line_breaks_beside_an_image(server):
    apart = asking(data_url("red"), text="One.")
    apart[0]["content"].append({"type": "text", "text": "Two."})
    found, wanted = (
        server.http.post("/tokenize", json={"messages": each}).json()
        for each in (apart, asking(data_url("red"), text="One.\nTwo."))
    )
    assert found["tokens"] == wanted["tokens"]


def test_the_three_apis_see_the_same_picture(server):
    red, blue = (chat(server, asking(data_url(colour))) for colour in ("red", "blue"))
    assert abs(first_logprob(red) - first_logprob(blue)) > 0.01
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(png("red")).decode()}
    blocks = user([{"type": "image", "source": source}, {"type": "text", "text": "What is this?"}])
    message = server.anthropic().messages.create(
        model="m", max_tokens=6, messages=blocks, extra_body={"temperature": 0}
    )
    parts = user(
        [{"type": "input_image", "image_url": data_url("red")}, {"type": "input_text", "text": "What is this?"}]
    )
    response = server.openai().responses.create(model="m", input=parts, max_output_tokens=6, temperature=0)
    # A full prefix cache hit shows that each API produced the same tokens and the same pixels.
    cached = red.json()["usage"]["prompt_tokens"] - 1
    assert message.usage.cache_read_input_tokens == response.usage.input_tokens_details.cached_tokens == cached


def test_a_tool_may_return_a_screenshot(server):
    image = {"type": "image", "source": {"type": "url", "url": data_url("green")}}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}

    def count(*images):
        result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Done"}, *images]}
        messages = [*user("Look."), call, *user([result])]
        return server.anthropic().messages.count_tokens(model="m", messages=messages).input_tokens

    assert count(image) - count() == 64 + 2  # the image's tokens, and the markers around them


def test_urls_are_fetched_only_from_the_named_hosts(server, host):
    base = f"http://127.0.0.1:{host.server_port}"
    wanted = first_logprob(chat(server, asking(data_url("red"))))
    assert first_logprob(chat(server, asking(f"{base}/moved"))) == pytest.approx(wanted, abs=0.02)
    refusals = {
        f"{base}/away": "--allowed-media-domains",
        f"http://localhost:{host.server_port}/secret": "--allowed-media-domains",
        f"http://127.0.0.1@localhost:{host.server_port}/secret": "--allowed-media-domains",
        "file:///red.png": "--allowed-media-domains",
        f"{base}/loop": "redirects more than 5",
        f"{base}/gone": "404",
        f"{base}/huge": "over 32 MiB",
    }
    for url, reason in refusals.items():
        response = chat(server, asking(url))
        assert (response.status_code, reason in response.text) == (400, True), response.text
    assert "/secret" not in host.paths


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (asking(*[data_url("red")] * 3), "At most 2 image"),
        (asking("data:image/png;base64,AAAA"), "not a PNG"),
        (user([{"type": "image_url"}]), "needs a URL"),
    ],
)
def test_bad_images_get_a_reason(server, messages, reason):
    response = chat(server, messages)
    assert (response.status_code, reason in response.text) == (400, True), response.text


def rendered(server, messages):
    tokens = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    return tokens.count(4096), server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_text_may_spell_the_placeholder_beside_an_image(server):
    images, text = rendered(server, asking(data_url("red"), text="<|image|>"))
    assert images == 1
    assert "<image|><|image|><turn|>" in text


@pytest.mark.parametrize(
    ("history", "shown"),
    [
        (asking(*[data_url("red")] * 3), 2),
        (asking("data:image/png;base64,AAAA", data_url("red")), 1),
        ([asking(data_url("red"))[0] | {"role": "system"}], 0),
    ],
)
def test_an_image_in_the_history_that_cannot_be_shown_fails_no_later_turn(server, history, shown):
    images, text = rendered(server, [*history, *user("Hi")])
    assert (images, text.count("[Left out: an image")) == (shown, 1)
    assert "<|image>" not in text.partition("[Left out")[0]


def test_many_replies_may_not_multiply_the_pixels(server):
    response = chat(server, asking(data_url("red"), data_url("red")), n=65)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "n")


def test_truncation_drops_whole_images(server):
    messages = asking(data_url("red"), data_url("blue"))
    whole = chat(server, messages).json()["usage"]["prompt_tokens"]
    assert chat(server, messages, truncate_prompt_tokens=whole - 30).json()["usage"]["prompt_tokens"] == whole - 69


def test_the_tower_can_be_left_out(folder):
    with LLM(folder, device="cpu", max_num_seqs=1, language_model_only=True) as llm:
        assert llm.chat(user("Hi"), SamplingParams(max_tokens=1))[0].outputs[0].token_ids
        with pytest.raises(RequestError, match="--language-model-only"):
            llm.chat(asking(data_url("red")))


@pytest.mark.parametrize(("own", "whole"), [(140, None), (None, 560), (140, 560)])
def test_the_image_budget_is_the_stored_processor_s_unless_a_flag_sets_it(folder, tmp_path, own, whole):
    copy = shutil.copytree(folder, tmp_path / "model")
    if own:
        transformers.Gemma4ImageProcessorPil(max_soft_tokens=own).save_pretrained(copy)
    if whole:
        settings = transformers.Gemma4ImageProcessorPil(max_soft_tokens=whole).to_dict()
        (copy / "processor_config.json").write_text(json.dumps({"image_processor": settings}))

    def budget(**options):
        return prepare(
            EngineOptions(model=str(copy), device="cpu", load_format="dummy", **options)
        ).spec.vision.max_tokens

    assert budget() == transformers.Gemma4ImageProcessorPil.from_pretrained(copy).max_soft_tokens
    assert budget(mm_processor_kwargs={"max_soft_tokens": 1120}) == 1120


@pytest.mark.parametrize("change", ["dropped", "quantized"])
def test_a_tower_that_is_not_whole_leaves_a_text_model(folder, tmp_path, change):
    copy = shutil.copytree(folder, tmp_path / "model")
    tensors = load_file(copy / "model.safetensors")
    projection = tensors.pop(name := "model.embed_vision.embedding_projection.weight")
    save_file(tensors | ({name: projection.char()} if change == "quantized" else {}), copy / "model.safetensors")
    assert prepare(EngineOptions(model=str(copy), device="cpu")).spec.vision is None
