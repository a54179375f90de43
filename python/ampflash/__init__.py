"""Gemma-4 and Qwen3.5 with speculative decoding on Ampere GPUs. The names in `__all__` are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from ampflash.errors import EngineError, Error, RequestError, SleepError, StartupError

if TYPE_CHECKING:
    from ampflash.chat.reply_parser import ToolCall
    from ampflash.generation.outputs import CompletionOutput, Delta, Logprob, RequestOutput
    from ampflash.generation.params import SamplingParams
    from ampflash.llm import LLM

__all__ = [
    "LLM",
    "CompletionOutput",
    "Delta",
    "EngineError",
    "Error",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "SleepError",
    "StartupError",
    "ToolCall",
]

# The module that defines each public name. The names are imported on first use, because vLLM imports this package in
# each of its processes to load ampflash's attention plugin, and needs none of them.
_HOMES = {
    "LLM": "llm",
    "SamplingParams": "generation.params",
    "ToolCall": "chat.reply_parser",
    **dict.fromkeys(("CompletionOutput", "Delta", "Logprob", "RequestOutput"), "generation.outputs"),
}

if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any misspelt name

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'ampflash' has no attribute {name!r}")
        return getattr(import_module(f"ampflash.{_HOMES[name]}"), name)
