"""Structured output: the formats that a request may prescribe for its answer, in each API's spelling."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, AliasPath, BeforeValidator, Field, model_validator
from pydantic_core import from_json

from ampflash.chat import lark
from ampflash.schema import Json, Schema

MAX_CHOICES = 4096

_JsonSchema = Annotated[
    Json,
    BeforeValidator(lambda schema: from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema),
    AfterValidator(lark.within_limits),
]
_Pattern = Annotated[str, Field(max_length=lark.MAX_PATTERN_LENGTH)]


class Structure(Schema):
    """The `structured_outputs` field of a request, as vLLM defines it."""

    json_schema: _JsonSchema | None = Field(default=None, validation_alias="json")
    json_object: bool = False
    regex: _Pattern | None = None
    choice: list[str] | None = Field(default=None, min_length=1, max_length=MAX_CHOICES)
    disable_any_whitespace: bool = False
    whitespace_pattern: _Pattern = lark.SOME_WHITESPACE

    @model_validator(mode="after")
    def _one_form(self) -> "Structure":
        if self.json_object + sum(form is not None for form in (self.json_schema, self.regex, self.choice)) != 1:
            raise ValueError("give exactly one of `json`, `json_object`, `regex` and `choice`")
        return self

    def expression(self) -> str:
        """This format as Lark grammar text: a rule's right-hand side, then a line for each terminal it defines."""
        if self.choice is not None:
            # A single terminal is much cheaper for the parser than a rule with an alternative for each choice.
            texts = [lark.literal(choice) for choice in self.choice if choice]
            return f"CHOICE{'' if all(self.choice) else '?'}\nCHOICE: {lark.either(texts)}" if texts else '""'
        if self.regex is not None:
            from llguidance import regex_to_lark  # imported late: only requests with a grammar need it

            return "/" + regex_to_lark(self.regex or "()", "d").replace("\0", r"\x00") + "/"
        schema = {"type": "object"} if self.json_schema is None else self.json_schema
        if self.disable_any_whitespace:
            return lark.json_value(schema, whitespace_flexible=False, item_separator=", ", key_separator=": ")
        return lark.json_value(schema, whitespace_pattern=self.whitespace_pattern)


class OutputFormat(Schema):
    """An output format: OpenAI's `response_format` or `text.format`, or Anthropic's `output_config.format`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = Field(
        default=None, validation_alias=AliasChoices("schema", AliasPath("json_schema", "schema"))
    )

    @model_validator(mode="before")
    @classmethod
    def _infer_type(cls, data: Any) -> Any:
        """Without a `type`, an empty format means plain text, and one with a schema means json_schema."""
        given = {key for key, value in data.items() if value is not None} if isinstance(data, dict) else set()
        if "json_schema" in given and not (isinstance(inner := data["json_schema"], dict) and "schema" in inner):
            raise ValueError("its `json_schema` needs a `schema`")
        if not given or "type" in given:
            return data
        if given.isdisjoint({"schema", "json_schema"}):
            raise ValueError("it needs a `type` of text, json_object or json_schema")
        return data | {"type": "json_schema"}

    @model_validator(mode="after")
    def _complete(self) -> "OutputFormat":
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs a `schema`")
        if self.type == "text" and self.json_schema is not None:
            raise ValueError("the type text takes no `schema`")
        return self

    def structure(self) -> Structure | None:
        if self.type == "text":
            return None
        # Pass the schema on even if the type is json_object, because llama.cpp's clients send that combination.
        return Structure.model_construct(json_schema=self.json_schema)
