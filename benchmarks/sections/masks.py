"""Times structured output's work on the host. It needs the model's tokenizer, and no card or weights."""

import json
import time
from collections.abc import Callable
from statistics import fmean
from typing import TypeVar

from ampflash import _native
from ampflash.chat.conversation import Conversation
from ampflash.generation.grammars import Grammars
from ampflash.generation.params import Sampling
from ampflash.generation.prompts import Prompts
from ampflash.images.placement import ImagePlacer
from ampflash.schema import parse_request
from harness import CONTEXT, Json, Run
from sections.lookup import common_length, tokenizer_and_format

Result = TypeVar("Result")

SCHEMA = {
    "type": "object",
    "properties": {
        "all": {"type": "boolean"},
        "line": {"type": "integer", "minimum": 1},
        "mode": {"enum": ["insert", "replace"]},
        "path": {"type": "string", "maxLength": 200},
        "tags": {"type": "array", "items": {"type": "string"}},
        "text": {"type": "string"},
    },
    "required": ["path", "text"],
    "additionalProperties": False,
}
ARGUMENTS = {"all": False, "line": 120, "mode": "insert", "path": "src/main.py", "tags": ["draft", "greeting"]}
ARGUMENTS |= {"text": 'def greet(name):\n    print("Hello, " + name)\n' * 5}
QUESTION = {"role": "user", "content": "Add a greeting."}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "edit", "arguments": ARGUMENTS}}]}


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    """Returns the result, and the milliseconds of CPU time that it took."""
    began = time.process_time()
    return work(), 1000 * (time.process_time() - began)


def forced_call(prompts: Prompts) -> list[int]:
    """The tokens of CALL in the model's own format, up to the marker that closes it."""
    asked, answered = (
        prompts.chat_tokens(Conversation.model_validate({"messages": messages, "add_generation_prompt": False}))
        for messages in ([QUESTION], [QUESTION, CALL])
    )
    assert prompts.markup.calls
    opener, closer = map(prompts.tokenizer.token_id, (prompts.markup.calls.opener, prompts.markup.calls.closer))
    reply = answered[common_length(asked, answered) :]
    return reply[reply.index(opener) : reply.index(closer) + 1]


def time_reply(prompts: Prompts, grammars: Grammars, fields: Json, reply: list[int]) -> Json:
    fields = fields | {"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": False}}
    job = prompts.chat(parse_request(Conversation, fields), parse_request(Sampling, fields))
    spec, compiling = timed(lambda: grammars.of(job, CONTEXT))
    assert spec
    grammar, masks = _native.read_grammar(spec), []
    for token in reply:
        grammar.advance(token)
        grammar.retreat()  # as after a rejected draft, which makes llguidance forget its last mask
        masks.append(timed(lambda: grammar.mask(prompts.vocab_size))[1])
        grammar.advance(token)
    return {"Once": compiling, "Mean mask": fmean(masks), "Slowest mask": max(masks), "Goal, mean mask": 2}


def masks(run: Run) -> None:
    model, tokenizer = tokenizer_and_format(run)
    vocab_size = model.spec.target.vocab_size
    prompts = Prompts(tokenizer, model.writer, model.markup, 4 * CONTEXT, vocab_size, ImagePlacer(None, ()))
    grammars = Grammars(tokenizer, model.markup, vocab_size, model.stop_tokens)
    run.record("Indexing the vocabulary", {"Once": timed(grammars.prepare)[1]})
    fields: Json = {"structured_outputs": {"json": SCHEMA}}
    run.record("A JSON schema", time_reply(prompts, grammars, fields, tokenizer.encode(json.dumps(ARGUMENTS))))
    if model.markup.calls:
        fields = {"tools": [{"function": {"name": "edit", "parameters": SCHEMA}}], "tool_choice": "required"}
        run.record("A forced tool call", time_reply(prompts, grammars, fields, forced_call(prompts)))
