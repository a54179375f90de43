"""Drives a request's grammar token by token, as the engine does."""

import json
import random

import numpy as np
from ampflash import _native
from ampflash.chat.conversation import Conversation
from ampflash.generation.grammars import Grammars
from ampflash.generation.outputs import join_deltas
from ampflash.generation.params import Sampling
from ampflash.generation.reply import Reply
from ampflash.schema import parse_request
from harness import user
from vocabularies import text_of


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


class Model:
    def __init__(self, prompts, stop):
        self.prompts, self.encode = prompts, prompts.tokenizer.encode
        self.stop = prompts.tokenizer.token_id(stop)
        self._grammars = Grammars(prompts.tokenizer, prompts.markup, prompts.vocab_size, [self.stop])
        # Random replies favour short tokens that close a string or a value, or they would never finish.
        self._enders = [
            self.stop,
            *(self.encode(text)[0] for text in ['"', "}", "]", ",", ":", *prompts.markup.markers]),
        ]

    def start(self, fields):
        fields = {"messages": user("Hi")} | fields
        job = self.prompts.chat(parse_request(Conversation, fields), parse_request(Sampling, fields))
        spec = self._grammars.of(job, 1000)
        return job, spec and _native.read_grammar(spec)

    def allowed(self, grammar):
        size = self.prompts.vocab_size
        return np.flatnonzero(np.unpackbits(np.frombuffer(grammar.mask(size), np.uint8), bitorder="little")[:size])

    def accepts(self, fields, *parts):
        """Whether the grammar allows the reply that `parts` join to. Each part is tokenized on its own."""
        _, grammar = self.start(fields)
        for token in (token for part in parts for token in self.encode(part)):
            if token not in self.allowed(grammar):
                return False
            grammar.advance(token)
        return self.stop in self.allowed(grammar)

    def random_reply(self, fields, seed, phrases=()):
        """Samples a random reply from the grammar, which often tries to write one of the `phrases`.

        Before each token it also advances and rolls back the grammar, as rejected drafts do. That must have no effect.
        """
        choose = random.Random(seed)
        job, grammar = self.start(fields)
        reply, deltas = Reply(job, 0, self.prompts.tokenizer), []
        phrase = []

        def pick():
            allowed = self.allowed(grammar)
            enders = np.intersect1d(allowed, self._enders)
            return int(choose.choice(enders if len(enders) and choose.random() < 0.4 else allowed))

        while not deltas or not deltas[-1].finish_reason:
            before, drafts = grammar.mask(self.prompts.vocab_size), 0
            while drafts < 3 and (draft := pick()) != self.stop:
                grammar.advance(draft)
                drafts += 1
            for _ in range(drafts):
                grammar.retreat()
            assert grammar.mask(self.prompts.vocab_size) == before
            if phrases and not phrase and choose.random() < 0.7:
                phrase = self.encode(choose.choice(phrases))
            token, *phrase = phrase if phrase and grammar.allows(phrase[0]) else [pick()]
            if token != self.stop:
                grammar.advance(token)
            deltas.append(reply.add(token, 0.0, [], "stop" if token == self.stop else None))
        return join_deltas(deltas)

    def reply_to(self, job, tokens):
        reply = Reply(job, 0, self.prompts.tokenizer)
        deltas = [reply.add(token, 0.0, []) for token in tokens]
        return join_deltas([*deltas, reply.add(self.stop, 0.0, [], "stop")])

    def written(self, *calls):
        """Renders tool calls as the model's chat template does."""
        message = {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in calls]}
        text = text_of(self.prompts.writer, [*user("Hi"), message], add_generation_prompt=False)
        markup = self.prompts.markup.calls
        return text[text.index(markup.opener) : text.rindex(markup.closer) + len(markup.closer)]
