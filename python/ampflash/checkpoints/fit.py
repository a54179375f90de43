"""Refuses a drafter that was not made for the target."""

from collections.abc import Iterable

from ampflash.errors import StartupError
from ampflash.specs import TargetSpec


def refuse_misfit(
    drafter: str, target: TargetSpec, expectations: Iterable[tuple[str, object, object]], others: list[str]
) -> None:
    """Raises StartupError if the drafter does not match the target.

    Each of `expectations` is (property name, the drafter's required value or None, the target's value). `others` lists
    further mismatches that the caller has found.
    """
    problems = [
        f"it needs a {what} of {wanted}, and the target's is {actual}"
        for what, wanted, actual in expectations
        if wanted not in (None, actual)
    ] + others
    if problems:
        raise StartupError(
            f"The drafter {drafter} does not fit {target.checkpoint.source}: {problems[0]}. "
            "Use a drafter trained for this model, or leave out --speculative-config."
        )
