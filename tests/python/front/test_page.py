"""The page at /, in Chromium."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from harness import CASES, TARGET, ZLAB, Server, counting, eventually, user

pytestmark = pytest.mark.heavy


@contextmanager
def opened(server):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        addresses, errors = [], []
        page.on("request", lambda request: addresses.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        yield page
    assert not errors
    assert all(address.startswith(f"{server.url}/") for address in addresses)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Send").wait_for()
    return page.locator(".reply").last


@pytest.fixture
def page(server):
    with opened(server) as page:
        page.get_by_label("Temperature").fill("0")
        yield page


def test_tokens_are_coloured_as_the_metrics_count_them(page, server):
    before = server.metric("spec_decode_num_accepted_tokens_total")
    reply = say(page, "Count from 3 to 40.")
    accepted = server.metric("spec_decode_num_accepted_tokens_total") - before
    assert reply.locator(".answer").text_content() == counting(3, 40)
    assert 0 < reply.locator(".drafted").count() in (accepted, accepted - 1)  # the stop token has no text
    colours = {
        reply.locator(kind).first.evaluate("e => getComputedStyle(e).background") for kind in (".drafted", ".sampled")
    }
    assert len(colours) == 2
    assert float(page.text_content("#rate")) > 0
    assert float(page.text_content("#round")) > 2


def test_a_conversation_with_thinking(page):
    say(page, "The code word is maple.")
    page.get_by_label("Think").check()
    reply = say(page, "What is the code word?")
    assert reply.locator(".answer").text_content() == "The code word is maple."
    assert reply.locator("details div").inner_text()


def test_a_conversation_shows_what_the_api_answers(each_kind):
    flags = ["--override-generation-config", '{"max_new_tokens": 24}', "--no-enable-prefix-caching"]
    with Server(*each_kind, *flags) as server, opened(server) as page:
        page.get_by_label("Temperature").fill("0")
        messages = []
        for question, thinks in (("Count from 3 to 40.", False), ("What is 47 + 35?", True)):
            page.get_by_label("Think").set_checked(thinks)
            reply = say(page, question)
            messages += user(question)
            body = {"messages": messages, "temperature": 0, "chat_template_kwargs": {"enable_thinking": thinks}}
            wanted = server.http.post("/v1/chat/completions", json=body).json()
            message, usage = wanted["choices"][0]["message"], wanted["usage"]
            shown = [reply.locator(part).text_content() for part in ("details div", ".answer")]
            assert shown == [message.get("reasoning") or "", message["content"] or ""]
            assert any(shown)
            summary = rf"{usage['completion_tokens']} tokens · .* prompt of {usage['prompt_tokens']},"
            assert re.match(summary, reply.locator("small").text_content())
            messages.append({"role": "assistant", "content": shown[1]})


def test_a_long_prompt_shows_its_progress_and_the_cache_s_use(each_kind):
    with Server(*each_kind, "--max-num-batched-tokens", 16) as server, opened(server) as page:
        page.get_by_label("Message").fill("1234567890" * 400)
        page.keyboard.press("Enter")
        page.get_by_text(re.compile(r"Reading the prompt: \d+ of \d+ tokens, about \d+ s left")).wait_for()
        page.locator("#cache", has_text=re.compile(r"\d+%")).wait_for()
        page.locator("#reading").wait_for(state="hidden", timeout=120_000)


def test_markup_stays_text(page):
    markup = '<img src="x"><b>bold</b>&amp;'
    chunk = {"choices": [{"delta": {"content": markup, "reasoning": markup}, "drafted": [False]}]}
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n"))
    say(page, markup)
    assert page.text_content("#chat").count(markup) == 3
    assert page.locator("#chat img, #chat b").count() == 0


def test_stop_cancels_and_a_refused_message_is_given_back(page, server):
    finished = server.metric("request_success_total")
    page.get_by_label("Message").fill(CASES["code"]["messages"][-1]["content"])
    page.keyboard.press("Enter")
    page.locator(".answer span").first.wait_for()
    page.get_by_role("button", name="Stop").click()
    eventually(lambda: server.metric("num_requests_running") == 0, seconds=5)
    assert server.metric("request_success_total") == finished
    say(page, "word " * 5000)
    assert "maximum context length" in page.text_content("#problem")
    assert page.get_by_label("Message").input_value() == "word " * 5000


def test_it_asks_for_the_api_key():
    flags = ["--device", "cpu", "--api-key", "sésame", "--speculative-config", json.dumps({"model": str(ZLAB)})]
    with Server(TARGET, *flags) as server, opened(server) as page:
        page.get_by_text("This server needs its API key.").wait_for()
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        page.get_by_text("That key is wrong.").wait_for()
        page.get_by_label("API key").fill("sésame")
        page.keyboard.press("Enter")
        page.get_by_text("4,096 tokens of context").wait_for()
        assert say(page, "What is 47 + 35?").locator(".answer").text_content() == "47 + 35 = 82"
        assert not page.get_by_label("API key").is_visible()
