"""Groups a streamed reply into blocks of text, reasoning and tool calls, for /v1/messages and /v1/responses."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from ampflash.chat.reply_parser import ToolCall
from ampflash.generation.outputs import Delta
from ampflash.schema import Json, encodable

Kind = Literal["reasoning", "text", "call"]
Change = Literal["start", "grow", "end"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # fragments of the text, or of the call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """A tool call's parsed arguments, or None if they are unfinished or malformed."""
        try:
            return encodable(from_json(self.text))
        except ValueError:
            return None


def split_calls(delta: Delta, open_call: str) -> tuple[list[ToolCall], list[ToolCall]]:
    """Splits the delta's tool-call fragments into those of the call with the id `open_call`, and those of new calls.

    In the reply, the former came before the delta's text, and the latter after it.
    """
    calls = delta.tool_calls
    return [each for each in calls if each.id == open_call], [each for each in calls if each.id != open_call]


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []

    def add(self, delta: Delta) -> Iterator[tuple[Change, Block]]:
        """Adds `delta` to the blocks, and yields each change that results, with the block that changed.

        After a "grow" change, the new fragment is `block.pieces[-1]`.
        """
        rest_of_open_call, new_calls = split_calls(delta, self.all[-1].call_id if self.all else "")
        for call in rest_of_open_call:
            yield from self._append("call", call.arguments, call)
        yield from self._append("reasoning", delta.reasoning or "")
        yield from self._append("text", delta.text)
        for call in new_calls:
            yield from self._append("call", call.arguments, call)
        if delta.finish_reason and self.all:
            yield "end", self.all[-1]

    def _append(self, kind: Kind, piece: str, call: ToolCall | None = None) -> Iterator[tuple[Change, Block]]:
        if not piece:
            return
        call_id, name = (call.id, call.name) if call else ("", "")
        if not self.all or (self.all[-1].kind, self.all[-1].call_id) != (kind, call_id):
            if self.all:
                yield "end", self.all[-1]
            self.all.append(Block(len(self.all), kind, call_id, name))
            yield "start", self.all[-1]
        self.all[-1].pieces.append(piece)
        yield "grow", self.all[-1]
