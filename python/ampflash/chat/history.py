"""Moves each tool result to just after the call that it answers, which is where a model expects it."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ampflash.chat.content import Part
from ampflash.chat.messages import Message
from ampflash.chat.notes import as_text

NO_RESULT = "[No result was given.]"


@dataclass
class _Step:
    """A message, and the results of its tool calls."""

    message: Message
    results: list[tuple[int, Message]] = field(default_factory=list)  # (index in `message.tool_calls`, result)
    answered: set[int] = field(default_factory=set)


class _OpenCalls:
    """Matches results to calls by id, or else by name and order, as some clients omit or reuse ids."""

    def __init__(self) -> None:
        self._by_id: dict[str, tuple[_Step, deque[int]]] = {}
        self._latest: _Step | None = None
        # For the latest message that has tool calls: their indexes, by function name. The key None lists all of them.
        self._by_name: dict[str | None, deque[int]] = {}

    def add(self, step: _Step) -> None:
        self._latest, self._by_name = step, defaultdict(deque)
        for index, call in enumerate(step.message.tool_calls):
            if call.id:
                if call.id not in self._by_id or self._by_id[call.id][0] is not step:
                    self._by_id[call.id] = step, deque()
                self._by_id[call.id][1].append(index)
            self._by_name[call.function.name].append(index)
            self._by_name[None].append(index)

    def take(self, result: Message) -> bool:
        """Attaches the result to its call. Returns False if no call matches."""
        if result.tool_call_id in self._by_id:
            step, indexes = self._by_id[result.tool_call_id]
            # Calls that share an id get one result each, in order, and the last gets any further results.
            index = indexes.popleft() if len(indexes) > 1 else indexes[0]
        else:
            waiting = self._by_name.get(result.name or None, deque())
            if self._latest is None:
                return False
            step = self._latest
            while waiting and waiting[0] in step.answered:
                waiting.popleft()
            if not waiting or (result.tool_call_id and step.message.tool_calls[waiting[0]].id):
                return False
            index = waiting.popleft()
        step.results.append((index, result))
        step.answered.add(index)
        return True


def with_results_in_place(messages: Sequence[Message], *, leave_last_open: bool) -> list[Message]:
    """Moves each `tool` message to just after the call that it answers, and gives it that call's name and id."""
    steps: list[_Step] = []
    calls = _OpenCalls()
    for message in _with_native_results_apart(messages):
        if message.role != "tool":
            steps.append(_Step(message))
            if message.tool_calls:
                calls.add(steps[-1])
        elif not calls.take(message):
            steps.append(_Step(_as_user_message(message)))
    ordered = []
    for step in steps:
        ordered.append(step.message)
        if step.results or not (leave_last_open and step is steps[-1]):
            ordered += _results(step)
    return ordered


def with_one_result_per_call(messages: Sequence[Message]) -> list[Message]:
    """Gives each call exactly one result, in the calls' order. `messages` come from `with_results_in_place`.

    This is for chat formats whose results carry no function name, so that only their order ties them to the calls.
    """
    ordered: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message.role == "tool"):
        if not are_results:
            ordered += group
            continue
        by_call: dict[int, list[Message]] = defaultdict(list)
        for result in group:
            by_call[result.call_index].append(result)
        for index, call in enumerate(ordered[-1].tool_calls):
            results = by_call[index] or [Message(role="tool", content=NO_RESULT, name=call.function.name)]
            parts = [part for result in results for part in result.parts]
            ordered.append(results[0].with_parts(parts) if len(results) > 1 else results[0])
    return ordered


def _with_native_results_apart(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if not message.tool_responses:
            yield message
            continue
        # Split a message that has Gemma's `tool_responses` into its calls, their results, and then its text.
        if message.tool_calls or message.reasoning:
            yield message.with_parts([], tool_responses=[])
        for result in message.tool_responses:
            value = result.response
            fields = value if isinstance(value, dict) else {"value": value}
            text = value if isinstance(value, str) else as_text(value)
            yield Message(role="tool", name=result.name, content=text, result_fields=fields)
        if message.content:
            yield Message(role=message.role, content=message.content)


def _as_user_message(result: Message) -> Message:
    """Converts a tool result that matches no call to a user message. The client may have trimmed the call away."""
    heading = Part(type="text", text=f"[Result of an earlier call{f' of {result.name}' if result.name else ''}]")
    return result.with_parts([heading, *result.parts], role="user", name=None, tool_call_id=result.tool_call_id or "")


def _results(step: _Step) -> Iterator[Message]:
    """Yields the results of one message's tool calls.

    Prompts have no call ids, so the model pairs a function's results with its calls by order. Each function's results
    are therefore put in the order of its calls, with NO_RESULT filling any gaps. If no call at all was answered, each
    gets NO_RESULT.
    """
    calls = step.message.tool_calls
    names = [call.function.name for call in calls]
    answered_names = {names[index] for index in step.answered}
    results = step.results + [
        (index, Message(role="tool", content=NO_RESULT))
        for index, name in enumerate(names)
        if index not in step.answered and (name in answered_names or not step.answered)
    ]
    by_name: dict[str, deque[tuple[int, Message]]] = defaultdict(deque)
    for pair in sorted(results, key=lambda pair: pair[0]):
        by_name[names[pair[0]]].append(pair)
    for slot, _ in results:
        index, result = by_name[names[slot]].popleft()
        yield result.model_copy(update={"name": names[index], "tool_call_id": calls[index].id, "call_index": index})
