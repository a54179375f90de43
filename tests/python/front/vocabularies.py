"""Tokenizers and templates like those of models too large for the tests, each wrapped in a `Prompts`."""

import itertools
import json
import string
from types import SimpleNamespace

from ampflash.chat.conversation import Conversation
from ampflash.chat.formats import choose_markup, choose_writer
from ampflash.chat.template import find_template
from ampflash.chat.tokenizer import Tokenizer
from ampflash.checkpoints.locate import open_model
from ampflash.generation.prompts import Prompts
from ampflash.images.placement import ImagePlacer
from ampflash.schema import parse_request
from harness import TARGET, copy_of
from tokenizers import Tokenizer as Trainable
from tokenizers import decoders, models, pre_tokenizers

# Like Qwen3's template: a turn for each message, tool results in user turns, reasoning only after the last question.
QWEN_TEMPLATE = """
{%- set last = namespace(question=0) %}
{%- for message in messages %}{% if message.role == 'user' %}{% set last.question = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + ('user' if message.role == 'tool' else message.role) + '\n' }}
    {%- if message.reasoning and loop.index > last.question %}
        {{- '<think>\n' + message.reasoning + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {{- ('' if loop.first else '\n') + '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

# Like Qwen3.5's and 3.8's templates: XML calls, a reply that starts inside its reasoning, and the same refusals.
QWEN_XML_TEMPLATE = """
{%- set effort = reasoning_effort | default('xhigh') %}
{%- if effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('No such effort.') }}{% endif %}
{%- set last = namespace(question=0) %}
{%- for message in messages %}
    {%- if message.role == 'user' and not (message.content | string).startswith('<tool_response>') %}
        {%- set last.question = loop.index %}
    {%- endif %}
{%- endfor %}
{%- if not last.question %}{{ raise_exception('No question.') }}{% endif %}
{{- '<|im_start|>system
' + effort + '
' }}
{%- if tools %}{{ tools | tojson + '<tool_call><function=f><parameter=a></tool_call>
' }}{% endif %}
{{- (messages[0].content if messages[0].role == 'system' else '') + '<|im_end|>
' }}
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {%- if not loop.first %}{{ raise_exception('A late system message.') }}{% endif %}
        {%- continue %}
    {%- elif message.role == 'tool' %}
        {{- '<|im_start|>user
<tool_response>
' + message.content + '
</tool_response>' }}
    {%- elif message.role == 'assistant' and (preserve_thinking or loop.index > last.question) %}
        {{- '<|im_start|>assistant
<think>
' ~ message.reasoning_content ~ '
</think>

' + message.content }}
    {%- else %}
        {{- '<|im_start|>' + message.role + '
' + message.content }}
    {%- endif %}
    {%- for call in message.tool_calls %}
        {{- ('' if loop.first else '
') + '<tool_call>
<function=' + call.function.name + '>
' }}
        {%- for key, value in call.function.arguments.items() %}
            {%- set text = value | tojson if value is iterable and value is not string else value | string %}
            {{- '<parameter=' + key + '>
' + text + '
</parameter>
' }}
        {%- endfor %}
        {{- '</function>
</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>
' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant
<think>
' + ('
</think>

' if enable_thinking is false else '') }}
{%- endif %}"""


def prompts_of(path, vocab_size, family="gemma4"):
    folder = open_model(str(path), download_dir=None)
    tokenizer = Tokenizer(folder, needs_bos=family == "gemma4")
    decoder = SimpleNamespace(family=family, layer_input_size=0)
    template = find_template(folder, None)
    writer, markup = choose_writer(template, decoder, tokenizer, {}), choose_markup(template, decoder, tokenizer)
    return Prompts(tokenizer, writer, markup, 2**18, vocab_size, ImagePlacer(None, ()))


def text_of(writer, messages, **fields):
    return "".join(writer.write(parse_request(Conversation, {"messages": messages, **fields})))


def qwen_like(parent, template=QWEN_TEMPLATE):
    return prompts_of(with_qwen_like_tokenizer(parent, template), 500, "qwen3")


def with_qwen_like_tokenizer(parent, template):
    """The test model with a byte-level tokenizer like Qwen's: markers are added tokens but not special ones."""
    from tokenizers import trainers  # imported late, as tokenizers 1.0 lacks it

    folder = copy_of(TARGET, parent)
    tokenizer = Trainable(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator(["\n\n", '{"name": "f", "arguments": {"a": [1, 2], "b": true}}\n'] * 9, trainer)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens([marker for marker in ("<tool_response>", "</tool_response>") if marker in template])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def gemma_sized(parent):
    """The test model's tokenizer, padded to Gemma's 262,144 tokens, with a special token among the last."""
    folder = copy_of(TARGET, parent)
    content = json.loads((folder / "tokenizer.json").read_bytes())
    vocab = content["model"]["vocab"]
    words = map("".join, itertools.product(["▁", "", '"', "▁▁"], *[string.ascii_lowercase + "é世1"] * 4))
    for word in itertools.islice(words, 0, None, 9):
        if len(vocab) < 262_143:
            vocab.setdefault(word, len(vocab))
    vocab["<|image|>"] = len(vocab)
    content["added_tokens"].append(content["added_tokens"][0] | {"id": len(vocab) - 1, "content": "<|image|>"})
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return prompts_of(folder, 262_144)
