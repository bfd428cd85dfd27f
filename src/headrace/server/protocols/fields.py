"""The types of the fields that several APIs have."""

from typing import Annotated, Any, Literal

import pydantic
from typing_extensions import TypeAliasType

from headrace.core.sampling_params import BIAS_RANGE, RANGES, TOKEN_KEY_PATTERN
from headrace.core.schema import Expected, FirstOf, Items, OrEmpty, Schema, Sized, Truthy, Unchecked, Verbatim, Within
from headrace.core.tokenize_params import TRUNCATION_RANGE
from headrace.server import limits
from headrace.text.message_schema import ChatMessage

# What these three may be depends on the model and the options. `ServedModel` checks that, and openapi.py shows it.
Model = TypeAliasType("Model", str)
TokenId = TypeAliasType("TokenId", pydantic.StrictInt)
NumAlternatives = TypeAliasType("NumAlternatives", int)

MaxTokens = Annotated[int, Within(RANGES["max_tokens"])]
Truncation = OrEmpty[Annotated[int, Within(TRUNCATION_RANGE)]]  # so 0 cuts nothing
Stop = Annotated[str, Sized("character", limits.MAX_STOP_CHARACTERS)]
Stops = Annotated[Items[Stop], Sized("stop string", limits.MAX_STOPS)]
Choices = Annotated[Items[str], Sized("choice", may_be_empty=False)]
Messages = Annotated[Items[ChatMessage], Sized("message", limits.MAX_MESSAGES, may_be_empty=False)]
FEW_TOOLS = Sized("tool", limits.MAX_TOOLS)

# `SamplingParams` reads the entries, by this pattern and this range. pydantic would list every bad one.
LogitBias = Annotated[
    dict[str, Unchecked[Annotated[float, Within(BIAS_RANGE)]]],
    Sized("entry", limits.MAX_LISTED_TOKENS),
    pydantic.Field(json_schema_extra={"propertyNames": {"pattern": f"^{TOKEN_KEY_PATTERN}$"}}),
]

_PromptText = Annotated[str, Sized("token", may_be_empty=False)]
_PromptIds = Annotated[Items[TokenId], Sized("token", may_be_empty=False)]
_PromptList = Annotated[Items[_PromptText | _PromptIds], Sized("prompt", limits.MAX_SEQUENCES, may_be_empty=False)]


def _form_of_prompts(given: Any) -> str | None:
    if isinstance(given, list):
        return "several" if given and isinstance(given[0], str | list) else "ids"
    return "text" if isinstance(given, str) else None


Prompts = Annotated[
    Annotated[_PromptText, pydantic.Tag("text")]
    | Annotated[_PromptIds, pydantic.Tag("ids")]
    | Annotated[_PromptList, pydantic.Tag("several")],
    pydantic.Discriminator(
        _form_of_prompts,
        custom_error_type="prompts_type",
        custom_error_message="Input should be a string, token ids, or a list of either",
    ),
]


def prompts_of(given: Prompts) -> list[Any]:
    """In the forms that the Python API takes."""
    prompts = given if _form_of_prompts(given) == "several" else [given]
    return [prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt} for prompt in prompts]


class TemplateVariables(Verbatim):
    """The chat template gets every key."""

    enable_thinking: Unchecked[bool | None] = None


# The model's tower checks their names and values.
MediaSettings = dict[str, Unchecked[bool | float | str | dict[str, int] | None]]

_JsonType = Literal["object", "array", "string", "integer", "number", "boolean", "null"]


class JsonSchema(Verbatim):
    """Any JSON schema, of which these are the commonest keywords. It is checked when it is made into a grammar."""

    type: Unchecked[_JsonType | list[_JsonType] | None] = None
    enum: Unchecked[list[Any] | None] = None
    required: Unchecked[list[str] | None] = None


def _check_function_name(name: str) -> str:
    if not name.isprintable() or "<" in name or ">" in name:
        raise Expected("printable, and without angle brackets")
    return name


FunctionName = Annotated[str, Sized("character", may_be_empty=False), pydantic.AfterValidator(_check_function_name)]


class Function(Verbatim):
    name: FunctionName
    description: Unchecked[str | None] = None
    parameters: OrEmpty[JsonSchema] = None
    strict: Unchecked[bool | None] = None


class Tool(Verbatim):
    """The chat template gets every key."""

    type: Literal["function"] = "function"
    function: Function


class PlainFormat(Schema):
    type: Literal["text", "json_object"]
    content: OrEmpty[JsonSchema] = pydantic.Field(None, alias="schema")  # as llama.cpp takes it

    def constraint(self) -> dict[str, Any]:
        if self.type == "text":
            return {}
        return {"json": self.content.given, "strict": False} if self.content else {"json_object": True}


class SchemaHolder(Schema):
    content: JsonSchema = pydantic.Field(alias="schema")
    strict: Truthy = False

    def constraint(self) -> dict[str, Any]:
        return {"json": self.content.given, "strict": self.strict}


class NestedSchemaFormat(Schema):
    """As the chat API spells it."""

    type: Literal["json_schema"]
    json_schema: SchemaHolder

    def constraint(self) -> dict[str, Any]:
        return self.json_schema.constraint()


class FlatSchemaFormat(SchemaHolder):
    """As the Responses API and Anthropic's spell it."""

    type: Literal["json_schema"]


Format = Annotated[
    PlainFormat | NestedSchemaFormat | FlatSchemaFormat,
    FirstOf("of type text, json_object, or json_schema with a schema"),
]


class JsonConstraint(Verbatim):
    content: JsonSchema | str = pydantic.Field(alias="json")
    disable_any_whitespace: Unchecked[bool | None] = None


class ObjectConstraint(Verbatim):
    json_object: Unchecked[Literal[True]]


class RegexConstraint(Verbatim):
    regex: str


class ChoiceConstraint(Verbatim):
    choice: Choices


class GrammarConstraint(Verbatim):
    grammar: str


def asks_for_nothing(constraint: Any) -> bool:
    """Some clients send every key, with null or false."""
    return isinstance(constraint, dict) and all(value in (None, False) for value in constraint.values())


StructuredOutputs = Annotated[
    Annotated[
        JsonConstraint | ObjectConstraint | RegexConstraint | ChoiceConstraint | GrammarConstraint,
        FirstOf("an object with one of json (a schema), json_object, regex, choice (a list of strings) and grammar"),
    ]
    | None,
    pydantic.BeforeValidator(lambda given: None if asks_for_nothing(given) else given),
]
