"""Replays known replies through the engine's prompt lookup. It needs the model's tokenizer, and no card or weights."""

import random
import time
from pathlib import Path

from ampflash import _native
from ampflash.chat.conversation import Conversation
from ampflash.chat.tokenizer import Tokenizer
from ampflash.startup.configure import configure
from ampflash.startup.devices import CPU
from ampflash.startup.prepare import PreparedModel, prepare_without_weights
from harness import Json, Run, Skip
from sections.lookup_cases import CASES, FILES, LIBRARY, Case, Change, changes

MIN_MATCH, MAX_MATCH, MAX_DRAFTS = 3, 32, 31  # the engine's settings when combined with DFlash
LEAST_CHANCE = 0.05  # prompt-lookup tokens less likely than this are assumed not to be verified
# Simulated drafters, each with its per-token acceptance probability p. That gives 1 / (1 - p) tokens a round.
DRAFTERS = {"No drafter": 0.0, "Drafter of 4": 0.75}
OTHER_CONVERSATIONS = 15
PROMPT_LENGTHS = (4096, 32_768, 262_144)

Tokens = list[int]


def common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    return next((at for at in range(length) if first[at] != second[at]), length)


def prefill(lookup: _native.PromptLookup, prompt: Tokens) -> list[float]:
    """Indexes a prompt slice by slice, and returns the seconds that each slice took."""
    lookup.start(prompt)
    seconds, done = [], False
    while not done:
        began = time.thread_time()
        done = lookup.read()
        seconds.append(time.thread_time() - began)
    return seconds


def rounds_of(lookup: _native.PromptLookup, prompt: Tokens, reply: Tokens, drafter_chance: float) -> int:
    """Counts the decoding rounds that `reply` would take.

    As in the engine, prompt lookup does not yet know the previous round's tokens when it drafts.
    """
    chance = random.Random(len(reply))
    drafter_is_right = [chance.random() < drafter_chance for _ in reply]
    prefill(lookup, prompt)
    lookup.extend(reply[:1])  # prefill gives the first token
    read, written, rounds = 1, 1, 0
    while written < len(reply):
        matched, drafts = lookup.draft()
        right = common_length(drafts, reply[read : read + len(drafts)])
        unread = written - read
        # The previous round's `unread` tokens must match the start of the draft, and only the rest counts.
        by_lookup = min(right - unread, likely_drafts(matched + unread))
        by_drafter = [*drafter_is_right[written : written + 15], False].index(False)
        lookup.extend(reply[read:written])
        read, written, rounds = written, written + 1 + max(by_lookup, by_drafter), rounds + 1
    return rounds


def likely_drafts(matched: int) -> int:
    chance = 1.0
    for count in range(MAX_DRAFTS):
        chance *= _native.ngram_chance(matched + count)
        if chance < LEAST_CHANCE:
            return count
    return MAX_DRAFTS


def tokens_of(model: PreparedModel, change: Change, shown: list[Json], reply: list[Json]) -> tuple[Tokens, Tokens]:
    """Tokenizes one case: returns its prompt, and its reply as the model would write it."""
    assert model.tokenizer and model.writer
    messages = [{"role": "user", "content": f"Please mend {change.path}."}, *shown]
    texts = (
        model.writer.write(
            Conversation.model_validate({"messages": messages + more, "add_generation_prompt": not more})
        )
        for more in ([], reply)
    )
    prompt, whole = ([token for chunk in model.tokenizer.chunks(text) for token in chunk] for text in texts)
    return prompt, whole[common_length(prompt, whole) :]


def replay(model: PreparedModel, texts: list[bytes], case: Case, files: list[Change]) -> Json:
    turns = []
    for change in files:
        earlier = tokens_of(model, change, case.show(change), [])[0] if case.shown_earlier else None
        turns.append((earlier, *tokens_of(model, change, [] if earlier else case.show(change), case.reply(change))))
    figures = {}
    full, exact = (_native.PromptLookup(MIN_MATCH, MAX_MATCH, given, bool(given)) for given in (texts, []))
    for drafter, chance in DRAFTERS.items():
        for heading, lookup in {f"{drafter}, verbatim only": exact, drafter: full}.items():
            rounds = 0
            for earlier, prompt, reply in turns:
                lookup.clear()
                if earlier:
                    prefill(lookup, earlier)
                rounds += rounds_of(lookup, prompt, reply, chance)
            figures[heading] = sum(len(reply) - 1 for *_, reply in turns) / rounds
    return figures


def tokenizer_and_format(run: Run) -> tuple[PreparedModel, Tokenizer]:
    options = run.options()
    model = prepare_without_weights(configure(options, (CPU,)), options, need_tokenizer=False)
    if model.tokenizer is None or model.writer is None:
        raise Skip("It needs a tokenizer and a chat format. Name a model that has them, or pass --tokenizer.")
    return model, model.tokenizer


def replayed(run: Run) -> None:
    model, tokenizer = tokenizer_and_format(run)
    texts = tokenizer.texts(model.spec.target.vocab_size)
    files = changes()[: run.scaled(FILES)]
    for label, case in CASES.items():
        run.record(label, replay(model, texts, case, files))


def microseconds_a_lookup(lookup: _native.PromptLookup, reply: Tokens) -> float:
    starts = range(0, len(reply), 4)
    began = time.thread_time()
    for start in starts:
        lookup.extend(reply[start : start + 4])
        lookup.draft()
    return 1e6 * (time.thread_time() - began) / len(starts)


def host_time(run: Run) -> None:
    """Times prompt lookup on the host, in its worst case: a reply of new code that matches no long prompt."""
    model, tokenizer = tokenizer_and_format(run)
    lookup = _native.PromptLookup(MIN_MATCH, MAX_MATCH, tokenizer.texts(model.spec.target.vocab_size), True)
    files = [path.read_text(encoding="utf-8").splitlines() for path in sorted(LIBRARY.glob("[a-z]*.py"))]
    listing = "".join(f"{at}\t{line}\n" for lines in files[: run.scaled(96)] for at, line in enumerate(lines, 1))
    tokens, reply = tokenizer.encode(listing), tokenizer.encode(Path(__file__).read_text(encoding="utf-8"))
    for length in map(run.scaled, PROMPT_LENGTHS):
        lookup.clear()
        for other in range(1, 1 + OTHER_CONVERSATIONS):
            prefill(lookup, tokens[other * run.scaled(32_768) :][: run.scaled(32_768)])
        steps = prefill(lookup, tokens[:length])
        next_turn = prefill(lookup, tokens[: length + run.scaled(1024)])
        figures = {"Indexing, ms": 1e3 * sum(steps), "Its longest step, ms": 1e3 * max(steps)}
        figures |= {"1,024 more in the next turn, ms": 1e3 * sum(next_turn)}
        run.record(f"A prompt of {length:,}", figures | {"A lookup, µs": microseconds_a_lookup(lookup, reply)})
