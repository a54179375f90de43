"""The engine's own questions to a model, for probes, trials and measurements."""

from ampflash.chat.template import ChatTemplate


def as_prompt(question: str, template: ChatTemplate | None, **variables: object) -> str:
    if template is None:
        return f"{question}\n\n"
    return template.render([{"role": "user", "content": question}], variables=variables)
