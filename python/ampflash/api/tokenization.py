"""vLLM's /tokenize, /detokenize and /render routes."""

from pydantic import AliasChoices, Field, StrictInt

from ampflash.api.completions import CompletionExchange
from ampflash.api.exchange import Exchange
from ampflash.chat.conversation import Conversation
from ampflash.generation.prompts import Prompts
from ampflash.schema import Json, Many, Schema, parse_request


class _Options(Schema):
    # If None: true for `prompt`, and false for `messages`, because the chat template adds the special tokens itself.
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class _Prompt(Schema):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))  # llama.cpp calls it `content`


class _Tokens(Schema):
    tokens: Many[StrictInt]


def tokenize(body: Json, prompts: Prompts) -> Json:
    options = parse_request(_Options, body)
    if body.get("messages") is not None:
        conversation = parse_request(Conversation, body)
        tokens = prompts.chat_tokens(conversation, add_special_tokens=bool(options.add_special_tokens))
    else:
        text = parse_request(_Prompt, body).prompt
        tokens = prompts.tokenizer.encode(text, add_special_tokens=options.add_special_tokens is not False)
    names = [prompts.tokenizer.piece(token).text for token in tokens] if options.return_token_strs else None
    return {"count": len(tokens), "max_model_len": prompts.context, "tokens": tokens, "token_strs": names}


def rendered(exchange: Exchange) -> Json | list[Json]:
    """The response of a /render route: the token ids of the request's prompts.

    vllm-router uses them to find the replica that has the prefix cached.
    """
    prompts = [{"token_ids": job.prompt} for job in exchange.jobs]
    return prompts if isinstance(exchange, CompletionExchange) else prompts[0]


def detokenize(body: Json, prompts: Prompts) -> Json:
    tokens = parse_request(_Tokens, body).tokens
    prompts.check_token_ids(tokens, "tokens")
    return {"prompt": prompts.tokenizer.decode(tokens)}
