"""OpenAI's /v1/chat/completions."""

from collections.abc import Sequence

from pydantic import Field

from ampflash.api.openai import OpenAIExchange, SharedFields
from ampflash.chat.conversation import Conversation
from ampflash.chat.reply_parser import ToolCall
from ampflash.errors import RequestError
from ampflash.generation.outputs import Delta, join_deltas
from ampflash.generation.params import MAX_LOGPROBS, MaxTokens, Sampling
from ampflash.generation.prompts import Prompts
from ampflash.schema import Json, parse_request


class _ChatFields(SharedFields):
    max_completion_tokens: MaxTokens = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = False


class ChatExchange(OpenAIExchange):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Json, model: str, prompts: Prompts) -> None:
        fields = parse_request(_ChatFields, body)
        if fields.top_logprobs and not fields.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        renamed = {
            "max_tokens": fields.max_completion_tokens or body.get("max_tokens"),
            "logprobs": fields.top_logprobs if fields.logprobs else None,
            "prompt_logprobs": fields.prompt_alternatives(None if fields.stream else fields.top_logprobs),
        }
        conversation = parse_request(Conversation, body)
        sampling = parse_request(Sampling, body | renamed)
        job = prompts.chat(conversation, sampling, add_special_tokens=fields.add_special_tokens)
        super().__init__([job], model, fields)
        self._tokenizer = prompts.tokenizer
        self._prompt_ids = {"prompt_token_ids": job.prompt} if fields.return_token_ids else {}
        self._announced_calls: set[str] = set()
        # As in vLLM, `echo` starts the reply with the conversation's last message, but only if that is an assistant
        # message (usually one that the reply continues).
        last = conversation.messages[-1]
        echoes = fields.echo and last.role == "assistant"
        self._echo = "\n".join(part.text for part in last.parts if part.type == "text") if echoes else ""

    def opening_events(self) -> str:
        role = {"delta": {"role": "assistant", "content": self._echo}, "logprobs": None, "finish_reason": None}
        return "".join(self._chunk([{"index": index, **role}], **self._prompt_ids) for index in range(self.replies))

    def whole(self, replies: Sequence[Sequence[Delta]]) -> Json:
        return super().whole(replies) | {"prompt_logprobs": None} | self._prompt_ids

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        return {"delta": self._delta(deltas[0])} if self.streamed else {"message": self._message(deltas)}

    def _message(self, deltas: Sequence[Delta]) -> Json:
        reply = join_deltas(deltas)
        return {
            "role": "assistant",
            "content": self._echo + reply.text or (None if reply.tool_calls or reply.reasoning else ""),
            **_both_names(reply.reasoning),
            "tool_calls": [_whole_call(call) for call in reply.tool_calls],
        }

    def _delta(self, delta: Delta) -> Json:
        fields: Json = _both_names(delta.reasoning) if delta.reasoning else {}
        if delta.tool_calls:
            fields["tool_calls"] = [self._call_piece(piece) for piece in delta.tool_calls]
        return fields | {"content": delta.text} if delta.text or not fields else fields

    def _call_piece(self, piece: ToolCall) -> Json:
        if piece.id in self._announced_calls:
            return {"index": piece.index, "function": {"arguments": piece.arguments}}
        self._announced_calls.add(piece.id)
        return {"index": piece.index, **_whole_call(piece)}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        return {"content": [self._token_logprobs(delta) for delta in deltas]}

    def _token_logprobs(self, delta: Delta) -> Json:
        entries = {
            token: {
                "token": self._token_name(token, entry.decoded_token),
                "logprob": entry.logprob,
                "bytes": list(self._tokenizer.piece(token).data),
            }
            for token, entry in (delta.logprobs or {}).items()
        }
        return entries[delta.token_id] | {"top_logprobs": list(entries.values())[: self._alternatives]}


def _both_names(reasoning: str | None) -> Json:
    """Some clients read `reasoning` and others `reasoning_content`, so both are sent."""
    return {"reasoning": reasoning, "reasoning_content": reasoning}


def _whole_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
