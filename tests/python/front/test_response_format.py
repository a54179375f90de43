"""How a `response_format` with a missing or unfitting `type` is read."""

import pytest
from ampflash import RequestError
from ampflash.generation.params import Sampling
from ampflash.schema import parse_request


@pytest.mark.parametrize(
    "given",
    [
        {"schema": {"const": 7}},
        {"type": None, "json_schema": {"name": "seven", "schema": {"const": 7}}},
        {"type": "json_object", "schema": {"const": 7}},
    ],
)
def test_a_format_that_plainly_holds_a_schema_is_obeyed(given):
    assert parse_request(Sampling, {"response_format": given}).structure.json_schema == {"const": 7}


@pytest.mark.parametrize(
    "given", [{"properties": {"a": {}}}, {"json_schema": {"type": "object"}}, {"type": "text", "schema": {}}]
)
def test_any_other_format_without_a_fitting_type_is_refused(given):
    with pytest.raises(RequestError) as refusal:
        parse_request(Sampling, {"response_format": given})
    assert refusal.value.param == "response_format"


@pytest.mark.parametrize("given", [{}, {"type": None}, {"type": "text", "json_schema": None}])
def test_an_empty_format_asks_for_nothing(given):
    assert parse_request(Sampling, {"response_format": given}).structure is None
