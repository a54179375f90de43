"""Adds `break` to a Jinja template's search loops, so that they end at their first hit.

For each message, Gemma's template loops over all later messages. After the first hit it sets a flag that skips the
loop's body, but the loop runs on. Without the `break`, rendering time is quadratic in the conversation's length.
"""

from jinja2 import nodes


def add_early_exits(template: nodes.Template) -> None:
    for loop in list(template.find_all(nodes.For)):
        if len(loop.body) != 1 or not isinstance(check := loop.body[0], nodes.If) or loop.else_ or loop.recursive:
            continue
        # The loop's body is a single `if`. Suppose that it tests a flag and one of its branches is empty. Taking that
        # branch cannot change the flag, so every later iteration would take it too. It can therefore be a `break`.
        if _is_flag(check.test, loop) and not check.body:
            check.body = [nodes.Break(lineno=check.lineno)]
        elif isinstance(check.test, nodes.Not) and _is_flag(check.test.node, loop) and not (check.elif_ or check.else_):
            check.else_ = [nodes.Break(lineno=check.lineno)]


def _is_flag(test: nodes.Node, loop: nodes.For) -> bool:
    """Whether `test` has the form `variable.attribute`, for a variable that the loop does not set."""
    set_by_loop = {
        name.name for name in (loop.target, *loop.target.find_all(nodes.Name)) if isinstance(name, nodes.Name)
    }
    variable = test.node if isinstance(test, nodes.Getattr) else None
    return isinstance(variable, nodes.Name) and variable.name not in {"loop", *set_by_loop}
