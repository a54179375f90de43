"""Turns a question into a prompt, for the engine's own start-up measurements and for benchmarks."""

from ampflash.chat.conversation import Conversation
from ampflash.chat.markup import PromptWriter
from ampflash.chat.messages import Message


def as_prompt(question: str, writer: PromptWriter | None, **variables: object) -> str:
    if writer is None:
        return f"{question}\n\n"
    messages = [Message(role="user", content=question)]
    return "".join(writer.write(Conversation(messages=messages, chat_template_kwargs=variables)))
