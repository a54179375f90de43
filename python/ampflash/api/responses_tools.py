"""Converts the Responses API's tools (function, custom, tool search, namespace) to plain functions for the model."""

from collections.abc import Iterable

from ampflash.chat.conversation import MAX_TOOLS
from ampflash.chat.json_schema import typed
from ampflash.chat.messages import CUSTOM_INPUT, MAX_NAME_LENGTH
from ampflash.chat.notes import warn_of_hidden_tool
from ampflash.errors import RequestError
from ampflash.schema import Json

TOOL_SEARCH = "tool_search"
_CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call", TOOL_SEARCH: "tool_search_call"}


class Toolbox:
    """Remembers how each tool was declared, so that a call is returned as the matching type of output item."""

    def __init__(self, tools: Iterable[Json]) -> None:
        self._functions: dict[str, Json] = {}  # this dict and the next are keyed by the name that the model sees
        self._call_fields: dict[str, Json] = {}
        self._names: dict[tuple[str, str], str] = {}  # maps (namespace, name) to the name that the model sees
        for tool in tools:
            if tool.get("type") != "namespace":
                self._add(tool)
                continue
            about = typed(tool.get("description"), str)
            for inner in typed(tool.get("tools"), list):
                self._add(typed(inner, dict), str(tool.get("name")), about)
                about = ""  # the namespace's description may be long, so only its first tool gets it

    @property
    def functions(self) -> list[Json]:
        return list(self._functions.values())

    def shown_name(self, item: Json) -> str:
        """The name that the model sees for the tool in `item`, which is a past call or a `tool_choice`."""
        namespace, name = str(item.get("namespace") or ""), str(item.get("name") or item.get("type"))
        return self._names.get((namespace, name), _qualified(namespace, name))

    def call_fields(self, shown_name: str) -> Json:
        return self._call_fields.get(shown_name, {"type": "function_call", "name": shown_name})

    def _add(self, tool: Json, namespace: str = "", about_namespace: str = "") -> None:
        kind = str(tool.get("type", "function"))
        if kind not in _CALL_TYPES or (kind == TOOL_SEARCH and tool.get("execution") != "client"):
            warn_of_hidden_tool(kind)
            return
        # Also accept a tool in the form of chat completions, which nests `name`, `parameters` and so on in `function`.
        tool = tool | typed(tool.get("function"), dict)
        name = TOOL_SEARCH if kind == TOOL_SEARCH else tool.get("name")
        if not name or not isinstance(name, str) or len(namespace) + len(name) > MAX_NAME_LENGTH:
            raise RequestError(f"Each of `tools` needs a `name` of at most {MAX_NAME_LENGTH:,} characters.", "tools")
        shown = self._names.get((namespace, name)) or self._free_name(_qualified(namespace, name))
        self._names[namespace, name] = shown
        if len(self._names) > MAX_TOOLS:
            raise RequestError(
                f"`tools` may have at most {MAX_TOOLS} functions, those in namespaces included.", "tools"
            )
        texts = [tool.get("description"), about_namespace and f"About {namespace}: {about_namespace}"]
        self._functions[shown] = {
            "name": shown,
            "description": "\n\n".join(str(text) for text in texts if text) or None,
            "parameters": _custom_parameters(tool) if kind == "custom" else tool.get("parameters"),
            "strict": tool.get("strict"),
        }
        named = {"execution": "client"} if kind == TOOL_SEARCH else {"name": name}
        self._call_fields[shown] = {"type": _CALL_TYPES[kind], **named} | (
            {"namespace": namespace} if namespace else {}
        )

    def _free_name(self, name: str) -> str:
        while name in self._functions:
            name += "_"
        return name


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _custom_parameters(tool: Json) -> Json:
    form = typed(tool.get("format"), dict)
    grammar = f" It must match this {form.get('syntax')} grammar:\n{form['definition']}" if "definition" in form else ""
    text = {"type": "string", "description": f"The tool's whole input, as plain text.{grammar}"}
    return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
