"""The settings that point each coding agent or chat front end at a server, in that client's own syntax."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass

KEY_VARIABLE = "VLLM_API_KEY"
_LONGEST_REPLY = 32_000  # tokens; the most that Claude Code and opencode ask for by default


@dataclass(frozen=True, kw_only=True)
class Served:
    """What a client needs to know about a running server."""

    url: str  # ends with /v1
    names: tuple[str, ...]  # the served model names; clients use the first by default
    context: int
    output_cap: int | None = None
    takes_images: bool = False
    needs_key: bool = False

    @property
    def output_limit(self) -> int:
        """The maximum reply length to configure in a client.

        Clients reserve this much of the context for the reply, so it is capped at a quarter of the context.
        """
        return min(self.output_cap or _LONGEST_REPLY, _LONGEST_REPLY, self.context // 4)

    @property
    def input_limit(self) -> int:
        return self.context - self.output_limit


@dataclass(frozen=True)
class ClientSettings:
    text: str  # exactly the text that the user pastes
    instructions: str


def codex(served: Served) -> ClientSettings:
    lines = [
        f"model = {_toml_string(served.names[0])}",
        'model_provider = "ampflash"',
        f"model_context_window = {served.context}",
        f"model_auto_compact_token_limit = {served.input_limit}",
        'web_search = "disabled"',  # only OpenAI's servers can run the web search tool
        "",
        "[model_providers.ampflash]",
        'name = "ampflash"',
        f"base_url = {_toml_string(served.url)}",
        'wire_api = "responses"',
        *([f'env_key = "{KEY_VARIABLE}"'] if served.needs_key else []),
    ]
    return ClientSettings(
        "\n".join(lines),
        "Save this as ~/.codex/ampflash.config.toml and run `codex --profile ampflash`. "
        "As ~/.codex/config.toml it is the default.",
    )


def claude_code(served: Served) -> ClientSettings:
    model = served.names[0]
    variables = {
        "ANTHROPIC_BASE_URL": served.url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": "",  # cleared, so that a real Anthropic key is not sent to this server
        "ANTHROPIC_MODEL": model,
        # Subagents and background tasks ask for models by these aliases.
        **{f"ANTHROPIC_DEFAULT_{alias}_MODEL": model for alias in ("FABLE", "OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(served.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(served.output_limit),
    }
    instructions = "Paste this into a shell, and run `claude` there."
    if "claude-" in model.lower():
        instructions += f" Claude Code may take {model} for one of its own models and ignore the context: rename it."
    return ClientSettings(_exports(variables, "ANTHROPIC_AUTH_TOKEN", served), instructions)


def opencode(served: Served) -> ClientSettings:
    model = {
        "tool_call": True,
        "attachment": served.takes_images,
        "modalities": {"input": ["text", "image"] if served.takes_images else ["text"], "output": ["text"]},
        "limit": {"context": served.context, "output": served.output_limit},
    }
    key = {"apiKey": f"{{env:{KEY_VARIABLE}}}"} if served.needs_key else {}
    config = {
        "$schema": "https://opencode.ai/config.json",
        "model": f"ampflash/{served.names[0]}",
        "small_model": f"ampflash/{served.names[0]}",
        "provider": {
            "ampflash": {
                "npm": "@ai-sdk/openai-compatible",
                "name": "ampflash",
                "options": {"baseURL": served.url, **key},
                "models": dict.fromkeys(served.names, model),
            }
        },
    }
    # opencode expands {env:NAME} and {file:PATH} anywhere in this file, even inside a model name that the server sent.
    # So escape their opening brace, except in apiKey, where the expansion is wanted.
    text = re.sub(r'(?<!"apiKey": ")\{(?=env:|file:)', r"\\u007b", json.dumps(config, indent=2))
    return ClientSettings(
        text, "Save this as opencode.json in a project, or as ~/.config/opencode/opencode.json, and run `opencode`."
    )


def open_webui(served: Served) -> ClientSettings:
    model = served.names[0]
    variables = {
        "OPENAI_API_BASE_URL": served.url,
        # DEFAULT_MODELS is a comma-separated list, so it cannot hold a name with a comma.
        **({} if "," in model else {"DEFAULT_MODELS": model}),
        "ENABLE_CONTEXT_COMPACTION": "true",
        "CONTEXT_COMPACTION_TOKEN_THRESHOLD": str(served.input_limit),
    }
    return ClientSettings(
        _exports(variables, "OPENAI_API_KEY", served),
        "Paste this into a shell, and run `open-webui serve` there. Settings that Open WebUI has stored win over "
        "these: if it has run before, enter the address and the key under Admin Settings, Connections.",
    )


CLIENTS: Mapping[str, Callable[[Served], ClientSettings]] = {
    "codex": codex,
    "claude-code": claude_code,
    "opencode": opencode,
    "open-webui": open_webui,
}


def _toml_string(text: str) -> str:
    """Quotes text for TOML. JSON's escapes are valid TOML as long as the text is printable."""
    return json.dumps(text, ensure_ascii=False)


def _exports(variables: Mapping[str, str], key_variable: str, served: Served) -> str:
    """Shell `export` lines for `variables`, and for `key_variable`, from which the client reads its API key.

    If the server needs no key, `key_variable` is set to a placeholder. Left alone, it would make the client ask for a
    login, or send this server a key that the user had set for another service.
    """
    words = {name: shlex.quote(value) for name, value in variables.items()}
    words[key_variable] = f'"${KEY_VARIABLE}"' if served.needs_key else "none"
    return "\n".join(f"export {name}={word}" for name, word in words.items())
