"""Adjusts a JSON schema's numbers to the range that llguidance supports."""

import math
from typing import Any

from ampflash.chat.json_schema import with_subschemas
from ampflash.errors import RequestError
from ampflash.schema import Json

LARGEST_NUMBER = 2**63 - 1024  # the largest double that fits in an int64
# The smallest magnitude of a nonzero bound. llguidance turns a bound into a regex, which nests one level deeper for
# each zero after the decimal point, so a tiny bound such as 5e-324 would nest too deeply.
_SMALLEST_NUMBER = 1e-30
_LARGEST_EXACT = 2**53 - 1
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")


def with_writable_numbers(schema: Any) -> Any:
    """Returns the schema with numeric bounds that llguidance can handle.

    Bounds are only ever tightened, so whatever the model generates still fits the original schema.
    """
    if isinstance(schema, list):
        return [with_writable_numbers(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    _check_constants([schema.get("const"), schema.get("enum")])
    fitted = with_subschemas(schema, with_writable_numbers)
    _fit_bound(fitted, *_LOWER, sign=1)
    _fit_bound(fitted, *_UPPER, sign=-1)
    return fitted


def _fit_bound(schema: Json, inclusive: str, exclusive: str, sign: int) -> None:
    """Tightens a numeric bound, in place, to one that llguidance supports. `sign` is 1 for lower, -1 for upper."""
    for keyword in (inclusive, exclusive):
        bound: Any = schema.get(keyword)
        if not _is_number(bound) or bound == 0 or _SMALLEST_NUMBER <= abs(bound) <= _LARGEST_EXACT:
            continue
        del schema[keyword]
        lowest = _writable_above(sign * bound, strictly=keyword == exclusive)
        if _is_number(schema.get(inclusive)):
            lowest = max(lowest, sign * schema[inclusive])
        schema[inclusive] = sign * lowest
        # If the minimum exceeds _LARGEST_EXACT, llguidance also needs a maximum. Likewise with the signs reversed.
        if lowest > _LARGEST_EXACT:
            schema.setdefault(_UPPER[0] if sign > 0 else _LOWER[0], sign * LARGEST_NUMBER)


def _writable_above(bound: float, *, strictly: bool) -> float:
    if abs(bound) < _SMALLEST_NUMBER:
        return _SMALLEST_NUMBER if bound > 0 else 0
    lowest = max(-LARGEST_NUMBER, math.floor(bound) + 1 if strictly else math.ceil(bound))
    if lowest > LARGEST_NUMBER:
        raise RequestError(f"A schema cannot require a number beyond ±{LARGEST_NUMBER:,}.")
    return int(float(lowest) if float(lowest) >= lowest else math.nextafter(lowest, math.inf))


def _check_constants(value: object) -> None:
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _check_constants(each)
    elif type(value) is int and abs(value) > _LARGEST_EXACT:
        raise RequestError(f"In a schema's `const` or `enum`, an integer may be at most ±{_LARGEST_EXACT:,}.")


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))
