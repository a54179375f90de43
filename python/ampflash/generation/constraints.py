"""Builds the grammar that a request's output format, tools and `tool_choice` impose on the reply."""

from dataclasses import replace

from ampflash.chat.conversation import Conversation
from ampflash.chat.lark import literal, token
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
    if markup is None or not conversation.offers_tools:
        return answer
    functions = conversation.callable_functions
    if answer is None and not conversation.forces_call:
        rules = markup.free_grammar(functions, tokenizer)
        return Constraint(f"start: body\n{rules}", "tools", each_call=True) if rules else None
    more = f"({literal(markup.separator)} call)*" if conversation.allows_several_calls else ""
    opener = token(tokenizer.token_id(markup.opener))
    calls = f"calls: call {more}\ncall: {opener} body\n{markup.forced_grammar(functions, tokenizer)}"
    if answer is None or conversation.forces_call:
        return Constraint(f"start: calls\n{calls}", "tool_choice")
    first_rule, _, other_rules = answer.lark.partition("\n")
    return replace(answer, lark=f"{first_rule} | calls\n{other_rules}\n{calls}")


def without_calls(sampling: Sampling, markup: CallMarkup | None, tokenizer: Tokenizer) -> Sampling:
    """Forbids tool calls by a negative logit bias on the token that opens a call, which is faster than a grammar."""
    if markup is None:
        return sampling
    barred = {tokenizer.token_id(markup.opener): -STRONGEST_BIAS}
    return sampling.model_copy(update={"logit_bias": sampling.logit_bias | barred})
