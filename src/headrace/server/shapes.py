"""JSON schemas of the request fields that are checked by hand, for the OpenAPI document."""

from typing import Any

from headrace.server import limits

Schema = dict[str, Any]

STRING, FLAG, OBJECT, NULL = ({"type": kind} for kind in ("string", "boolean", "object", "null"))
NAME = {"type": "string", "minLength": 1}
TOKEN = {"$ref": "#/components/schemas/TokenId"}
NUM_ALTERNATIVES = {"$ref": "#/components/schemas/NumAlternatives"}
JSON_SCHEMA = {"$ref": "#/components/schemas/JsonSchema"}


def number(low: float, high: float | None = None, kind: str = "number") -> Schema:
    return {"type": kind, "minimum": low} | ({} if high is None else {"maximum": high})


def integer(low: int, high: int | None = None) -> Schema:
    return number(low, high, "integer")


def words(*values: str) -> Schema:
    return {"type": "string", "enum": list(values)}


def either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def listed(item: Schema, least: int = 0, most: int | None = None) -> Schema:
    return {"type": "array", "items": item, "minItems": least} | ({} if most is None else {"maxItems": most})


def record(required: dict[str, Schema], /, **optional: Schema) -> Schema:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def tagged(kind: str, required: dict[str, Schema] | None = None, /, **optional: Schema) -> Schema:
    return record({"type": words(kind), **(required or {})}, **optional)


def mapping(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value}


_TYPE = words("object", "array", "string", "integer", "number", "boolean", "null")
COMMON_KEYWORDS = record({}, type=either(_TYPE, listed(_TYPE, 1)), enum=listed({}, 1), required=listed(STRING))
_TEXT = either(STRING, listed(record({"type": words("text", "input_text", "output_text"), "text": STRING})))
_TEXTS = either(NAME, listed(NAME, 1, limits.MAX_SEQUENCES))
_PROMPTS = either(_TEXTS, listed(TOKEN, 1), listed(listed(TOKEN, 1), 1, limits.MAX_SEQUENCES))
_STOPS = listed(STRING | {"maxLength": limits.MAX_STOP_CHARACTERS}, 0, limits.MAX_STOPS)
_MODES, _NAMED = words("auto", "none", "required"), record({"name": NAME})
_FORMATS = tagged("text"), tagged("json_object")
_FLAT_FORMAT = either(*_FORMATS, tagged("json_schema", {"schema": JSON_SCHEMA}))
_FUNCTION = {"description": STRING, "parameters": JSON_SCHEMA, "strict": FLAG}
_CALL = tagged("function", {"function": record({"name": NAME, "arguments": STRING})}, id=STRING)
_ALLOWED = {"mode": words("auto", "required"), "tools": listed(either(_NAMED, record({"function": _NAMED})))}
_MESSAGE = either(
    record({"role": words("system", "developer", "user", "tool"), "content": _TEXT}, tool_call_id=STRING),
    record({"role": words("assistant")}, content=_TEXT, reasoning=STRING, tool_calls=listed(_CALL)),
)
_ITEM = either(
    record({"role": words("system", "developer", "user", "assistant"), "content": _TEXT}),
    tagged("function_call", {"name": NAME, "arguments": STRING}, call_id=STRING),
    tagged("function_call_output", {"output": _TEXT}, call_id=STRING),
    tagged("reasoning", content=listed(tagged("reasoning_text", {"text": STRING}))),
)
_BLOCK = either(
    tagged("text", {"text": STRING}),
    tagged("thinking", {"thinking": STRING}),
    tagged("tool_use", {"name": NAME}, id=STRING, input=OBJECT),
    tagged("tool_result", tool_use_id=STRING, content=_TEXT),
)

# By the name of a field, wherever it appears.
FIELDS: dict[str, Schema] = {
    "n": integer(1, limits.MAX_N),
    "temperature": number(0),
    "top_p": {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    "top_k": integer(-1),
    "min_p": number(0, 1),
    "repetition_penalty": {"type": "number", "exclusiveMinimum": 0},
    "seed": integer(-(1 << 63), (1 << 64) - 1),
    "dimensions": integer(1),
    "truncate_prompt_tokens": either({"const": -1}, integer(1)),
    "logit_bias": mapping(number(-1e30, 1e30))
    | {"propertyNames": {"pattern": "^[0-9]{1,10}$"}, "maxProperties": limits.MAX_LISTED_TOKENS},
    "allowed_token_ids": listed(TOKEN, 1, limits.MAX_LISTED_TOKENS),
    "bad_words": listed(NAME),
    "stop": either(_STOPS["items"], _STOPS),
    "stop_sequences": _STOPS,
    "stop_token_ids": listed(TOKEN, 0, limits.MAX_STOPS),
    "structured_outputs": either(
        record({"json": either(JSON_SCHEMA, STRING)}, disable_any_whitespace=FLAG),
        record({"json_object": {"const": True}}),
        record({"regex": STRING}),
        record({"choice": listed(STRING, 1)}),
        record({"grammar": STRING}),
    ),
    "guided_json": either(JSON_SCHEMA, STRING),
    "guided_choice": listed(STRING, 1),
    "response_format": either(*_FORMATS, tagged("json_schema", {"json_schema": record({"schema": JSON_SCHEMA})})),
    "stream_options": record({}, include_usage=FLAG, continuous_usage_stats=FLAG),
    "chat_template_kwargs": record({}, enable_thinking=FLAG),
    "modalities": listed(words("text"), 0, 1),
    "messages": listed(_MESSAGE, 1, limits.MAX_MESSAGES),
    "tools": listed(tagged("function", {"function": record({"name": NAME}, **_FUNCTION)}), 0, limits.MAX_TOOLS),
    "tool_choice": either(
        _MODES, tagged("function", {"function": _NAMED}), tagged("allowed_tools", {"allowed_tools": record(_ALLOWED)})
    ),
    "input": _PROMPTS,
    "tokens": listed(TOKEN),
    "metadata": mapping(STRING),
    "lora_name": NAME | {"maxLength": limits.MAX_NAME_CHARACTERS},
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), number(-2, 2)),
    **dict.fromkeys(("min_tokens", "max_tokens", "max_completion_tokens", "max_output_tokens", "top_n"), integer(0)),
    **dict.fromkeys(("top_logprobs", "prompt_logprobs"), NUM_ALTERNATIVES),
    **dict.fromkeys(("text_1", "text_2"), _TEXTS),
}
_ANTHROPIC = {
    "messages": listed(
        record({"role": words("user", "assistant"), "content": either(STRING, listed(_BLOCK))}), 1, limits.MAX_MESSAGES
    ),
    "system": _TEXT,
    "tools": listed(
        record({"name": NAME, "input_schema": JSON_SCHEMA}, description=STRING, strict=FLAG), 0, limits.MAX_TOOLS
    ),
    "tool_choice": either(
        record({"type": words("auto", "none", "any")}, disable_parallel_tool_use=FLAG), tagged("tool", {"name": NAME})
    ),
    "thinking": record({"type": words("enabled", "adaptive", "disabled")}),
    "output_config": record({}, format=_FLAT_FORMAT),
    "output_format": _FLAT_FORMAT,
}
# By the name of a body's class, where it differs.
OWN_FIELDS: dict[str, dict[str, Schema]] = {
    "CompletionBody": {"prompt": _PROMPTS, "logprobs": NUM_ALTERNATIVES},
    "ChatBody": {"documents": listed(mapping(STRING))},
    "ResponsesBody": {
        "input": either(STRING, listed(_ITEM, 1, limits.MAX_MESSAGES)),
        "tools": listed(tagged("function", {"name": NAME}, **_FUNCTION), 0, limits.MAX_TOOLS),
        "tool_choice": either(_MODES, tagged("function", {"name": NAME}), tagged("allowed_tools", _ALLOWED)),
        "text": record({}, format=_FLAT_FORMAT),
        "reasoning": record({}, effort=STRING),
    },
    "CountBody": _ANTHROPIC,
    "MessagesBody": _ANTHROPIC,
    "RerankBody": {"query": NAME, "documents": listed(either(NAME, record({"text": NAME})), 1, limits.MAX_SEQUENCES)},
}

OPENAI_ERROR = record({"error": record({"message": NAME, "type": NAME, "param": either(STRING, NULL), "code": NAME})})
ANTHROPIC_ERROR = tagged("error", {"error": record({"type": NAME, "message": NAME})})
