"""The calibration prompts. Autotuning checks lower-precision kernels on the model's answers to them."""

from pathlib import Path

QUESTIONS = (
    "Why does a long answer from a language model take so long? Explain it to a programmer.",
    "Write a Python class for an LRU cache whose entries expire. Reply with the code only.",
    "Write the opening of a story about a lighthouse keeper who finds a radio that plays tomorrow's news.",
    "A train leaves at 9:40 at 84 km/h, and a second follows at 10:05 at 119 km/h. When does it catch up? Show how.",
    "Erkläre auf Deutsch, wie eine Wärmepumpe funktioniert, und übersetze jeden Satz ins Japanische.",
    "Invent five customer orders as JSON, each with an id, a date, an address and a list of items with prices.",
)

_LONG_TEXT_CHARACTERS = 48_000


def long_question() -> str:
    """A long prompt, made of this package's own source code and a question about its start."""
    files = sorted((Path(__file__).parents[1] / "checkpoints").glob("[!_]*.py"))
    text = "\n".join(f"# {file.name}\n{file.read_text(encoding='utf-8')}" for file in files)
    return (
        f"{text[:_LONG_TEXT_CHARACTERS]}\n\n"
        "Explain what the first file above does, step by step. Quote its names and its error messages exactly."
    )
