"""What a request's form and its `tool_choice` allow the reply to be."""

from dataclasses import replace

from ampflash.chat.call_grammar import call_rules
from ampflash.chat.conversation import Conversation
from ampflash.chat.markup import CallMarkup
from ampflash.chat.tokenizer import Tokenizer
from ampflash.generation.job import Constraint
from ampflash.generation.params import STRONGEST_BIAS, Sampling


def answer_constraint(sampling: Sampling) -> Constraint | None:
    if (structure := sampling.structure) is None:
        return None
    field = "structured_outputs" if sampling.structured_outputs else "response_format"
    return Constraint(f"start: {structure.expression()}", field)


def chat_constraint(
    conversation: Conversation, sampling: Sampling, markup: CallMarkup | None, tokenizer: Tokenizer
) -> Constraint | None:
    answer = answer_constraint(sampling)
    if not (markup and conversation.offers_tools and (answer or conversation.forces_call)):
        return answer
    calls = call_rules(conversation, markup, tokenizer)
    if answer is None or conversation.forces_call:
        return Constraint(f"start: calls\n{calls}", "tool_choice")
    return replace(answer, lark=f"{answer.lark} | calls\n{calls}")


def without_calls(sampling: Sampling, markup: CallMarkup | None, tokenizer: Tokenizer) -> Sampling:
    """Bars the token that opens a call. Unlike a grammar, a bias does not make the host wait for each round."""
    if markup is None:
        return sampling
    barred = {tokenizer.token_id(markup.opener): -STRONGEST_BIAS}
    return sampling.model_copy(update={"logit_bias": sampling.logit_bias | barred})
