"""Builds the long-context test: a long text with secret numbers hidden in it, and questions that ask for them."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain, islice, product
from typing import NamedTuple

from ampflash.chat.conversation import Conversation
from ampflash.chat.markup import PromptWriter
from ampflash.chat.messages import Message
from ampflash.chat.tokenizer import Tokenizer
from ampflash.doctor.long_context.chronicle import chapters
from ampflash.startup.prompting import as_prompt

QUESTION_TOKENS = 128  # tokens reserved for a question after the text

# The text is presented as the model's reply to this request, since chat models are trained to predict only replies.
_REQUEST = "Write a very long text."
_SUMMARY = "Describe in detail what that text is about, from its beginning to its end."
_TEXT_MARK = "TEXT-GOES-HERE"
_COLOURS = ("red", "blue", "green", "black", "white", "yellow", "silver", "purple", "brown", "orange")
_THINGS = ("door", "tiger", "violin", "rocket", "garden", "mirror", "castle", "bicycle", "umbrella", "dragon")
_MOST_SECRETS = 10
_TOKENS_PER_SECRET = 400  # at most one secret for this many tokens, so a short text has fewer than _MOST_SECRETS
_LONGEST_LINE = 100  # a secret is inserted at the next line break, or after this many tokens if none comes


class Question(NamedTuple):
    # The tokens to append to the text: the question, then the words that come before the number in the answer.
    tokens: tuple[int, ...]
    answer: str


class Stage(NamedTuple):
    """A section of the text, tokens[start:end], with questions about secrets hidden anywhere in tokens[:end]."""

    start: int
    end: int
    questions: tuple[Question, ...]


class Document(NamedTuple):
    tokens: tuple[int, ...]
    # The positions left out of perplexity and KL: those of the opening _REQUEST turn and of the secrets.
    unscored: frozenset[int]
    stages: tuple[Stage, ...]
    summary_request: tuple[int, ...]  # a request for a summary, which can be appended after any stage


def text_tokens(tokenizer: Tokenizer, text: str, most: int) -> list[int]:
    return list(islice(chain.from_iterable(tokenizer.chunks([text])), most))


def build_document(
    tokenizer: Tokenizer, writer: PromptWriter | None, opening: Sequence[int], ends: Sequence[int]
) -> Document:
    """Builds the text from `opening` followed by generated chapters, with a stage ending at each of `ends`."""
    rng = random.Random(0)
    names = rng.sample([" ".join(pair) for pair in product(_COLOURS, _THINGS)], len(_COLOURS) * len(_THINGS))
    text = chain(opening, chain.from_iterable(map(tokenizer.encode, chapters())))
    tokens = tokenizer.encode(as_prompt(_REQUEST, writer, enable_thinking=False), add_special_tokens=writer is None)
    unscored = set(range(len(tokens)))
    questions: dict[int, list[Question]] = {end: [] for end in ends}
    for (position, end), name in zip(_secret_places(ends), names, strict=False):
        tokens += islice(text, max(0, position - len(tokens)))
        tokens += _rest_of_line(tokenizer, text)
        statement, number = f"The secret number of the {name} is", str(rng.randrange(10**5, 10**6))
        secret = tokenizer.encode(f"\n{statement} {number}.\n\n")
        unscored.update(range(len(tokens), len(tokens) + len(secret)))
        tokens += secret
        if len(tokens) <= end:
            asking = _next_turn(writer, f"What is the secret number of the {name}?") + statement
            questions[end].append(Question(tuple(tokenizer.encode(asking)), number))
    tokens += islice(text, max(0, ends[-1] - len(tokens)))
    stages = (Stage(start, end, tuple(questions[end])) for start, end in zip((1, *ends), ends, strict=False))
    summary_request = tuple(tokenizer.encode(_next_turn(writer, _SUMMARY)))
    return Document(tuple(tokens[: ends[-1]]), frozenset(unscored), tuple(stages), summary_request)


def _secret_places(ends: Sequence[int]) -> list[tuple[int, int]]:
    """Where to hide each secret, as (token position, `end` of the stage that asks for that secret).

    The secrets that a stage asks for are spread evenly from position 0 to its `end`.
    """
    counts = {end: min(_MOST_SECRETS, end // _TOKENS_PER_SECRET) for end in ends}
    return sorted((int((n + 0.5) / count * end), end) for end, count in counts.items() for n in range(count))


def _rest_of_line(tokenizer: Tokenizer, text: Iterator[int]) -> Iterator[int]:
    for token in islice(text, _LONGEST_LINE):
        yield token
        if b"\n" in tokenizer.piece(token).data:
            return


def _next_turn(writer: PromptWriter | None, question: str) -> str:
    """What follows the long text in order to ask `question`: a user turn, then the opening of the model's reply."""
    if writer is None:
        return f"\n\n{question}\n\n"
    turns = [Message(role="user", content=_REQUEST), Message(role="assistant", content=_TEXT_MARK)]
    messages = [*turns, Message(role="user", content=question)]
    conversation = Conversation(messages=messages, chat_template_kwargs={"enable_thinking": False})
    return "".join(writer.write(conversation)).rpartition(_TEXT_MARK)[2]
