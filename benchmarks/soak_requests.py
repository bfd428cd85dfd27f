"""The soak test's requests, and what is compared of their replies."""

import random
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

TEXT, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
MAX_MODEL_LEN = 1024
ADAPTERS = [f"adapter-{index}" for index in range(6)]

_WORDS = "the a of water wheel river mill stone turns grinds flour slowly why how 3 14 é 水車 🌊 , . ?".split()  # noqa: SIM905
_SYSTEMS = ["Answer briefly. " * count for count in (1, 10, 25)]  # prefixes that requests share
_FAULTS: list[Json] = [
    {"temperature": -1},
    {"model": "absent"},
    {"max_tokens": "many"},
    {"priority": "urgent"},
    {"stop": ["a"] * 300},
    {"logit_bias": {"999999": 1}},
    {"structured_outputs": {"regex": "("}},
    {"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}},
    {"prompt": "mill " * 50_000, "input": "mill " * 50_000, "messages": [{"role": "user", "content": "mill " * 9000}]},
]


@dataclass(frozen=True)
class Case:
    path: str
    body: Json
    is_valid: bool = True


def random_case(rng: random.Random) -> Case:
    path = rng.choice([TEXT, TEXT, CHAT, CHAT, CHAT, RESPONSES, MESSAGES])
    text = _words(rng, rng.randint(200, 350) if rng.random() < 0.06 else rng.randint(1, 25))
    body: Json = {
        "model": rng.choice([None, None, None, *ADAPTERS]) if rng.random() < 0.6 else None,
        "stream": rng.random() < 0.5,
        "seed": rng.getrandbits(32),
        "temperature": rng.choice([0, 0.7, 1.2]),
        "max_tokens": rng.choice([1, 8, 30, 60, 120]),
        "priority": rng.choice([-1, 0, 0, 0, 5]),
    }
    extras = {"top_p": 0.9, "top_k": 20, "repetition_penalty": 1.2, "stop": ["ing", ".\n"], "ignore_eos": True}
    body |= {name: value for name, value in extras.items() if rng.random() < 0.25}
    if path in (TEXT, CHAT):
        body |= {"return_token_ids": True, "n": rng.choice([1, 1, 1, 3])}
    if path == TEXT:
        body |= {"prompt": text, "logprobs": rng.randint(0, 5), "echo": rng.random() < 0.2}
    else:
        body |= _conversation(rng, path, text)
    if "tools" not in body and rng.random() < 0.25:
        body["structured_outputs"] = rng.choice(
            [{"json": _schema(rng)}, {"regex": f"[a-z ]{{{rng.randint(1, 60)}}}"}, {"choice": rng.sample(_WORDS, 3)}]
        )
    elif "tools" not in body and rng.random() < 0.1:
        body |= rng.choice([{"json_schema": _loose_schema(rng)}, {"grammar": 'root ::= [a-z]{1,30} "s"'}])
    if rng.random() < 0.1:
        return Case(path, body | {"tools": None, "tool_choice": None} | rng.choice(_FAULTS), is_valid=False)
    if rng.random() < 0.05:
        return rng.choice(
            [
                Case("/infill", {"input_prefix": text, "input_suffix": text}, is_valid=False),  # no tokens for it
                Case("/tokenize", {"prompt": text}),
                Case("/detokenize", {"tokens": token_ids(rng, 20)}),
                Case("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": text}]}),
            ]
        )
    return Case(path, body)


def next_turn(rng: random.Random, case: Case, response: Json) -> tuple[Case, Case]:
    """A request that goes on from a stored response, and one that needs no store and must get the same reply."""
    asked = [{"role": "user", "content": _words(rng, rng.randint(1, 25))}]
    whole = Case(RESPONSES, case.body | {"input": [*case.body["input"], *response["output"], *asked]})
    return Case(RESPONSES, case.body | {"input": asked, "previous_response_id": response["id"]}), whole


def response_of(events: list[Json]) -> Json:
    """Of the Responses API, streamed or not."""
    return events[-1].get("response", events[-1])


def token_ids(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(100, 40_000), k=count)


def essence(path: str, events: list[Json]) -> Any:
    """The text, calls, tokens and logprobs of a reply, whether it came as one event or as a stream of them."""
    if path == RESPONSES:
        return [item.get("arguments", item.get("content")) for item in response_of(events)["output"]]
    if path == MESSAGES:
        parts = [part for event in events for part in event.get("content", [event.get("delta", {})])]
        return "".join(part.get("text", "") for part in parts), events[-2:][0]["usage"]["output_tokens"]
    if path not in (TEXT, CHAT):
        return events
    choices: dict[int, list[Any]] = {}
    for choice in (choice for event in events for choice in event["choices"]):
        message, scores = choice.get("message") or choice.get("delta") or {}, choice["logprobs"] or {}
        parts = [
            choice.get("text") or message.get("content") or "",
            "".join(call["function"]["arguments"] for call in message.get("tool_calls", ())),
            choice["finish_reason"] or "",
            choice["token_ids"],
            *(scores.get(key, []) for key in ("content", "token_logprobs", "top_logprobs")),
        ]
        earlier = choices.get(choice["index"])
        choices[choice["index"]] = [a + b for a, b in zip(earlier, parts, strict=True)] if earlier else parts
    return choices


def _words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


def _schema(rng: random.Random) -> Json:
    properties = {rng.choice(_WORDS): {"type": "string", "maxLength": rng.randint(1, 40)}, "n": {"type": "integer"}}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _loose_schema(rng: random.Random) -> Json:
    properties = {
        "day": {"type": "string", "format": "date"},
        "word": {"type": "string", "pattern": "^(?!a)[a-z]{1,9}$"},
    }
    return {"type": "object", "properties": properties, "required": rng.sample(list(properties), 1)}


def _conversation(rng: random.Random, path: str, text: str) -> Json:
    system, asked = rng.choice(_SYSTEMS), [{"role": "user", "content": text}]
    function = {"name": "look_up", "parameters": _schema(rng), "strict": True}
    if rng.random() < 0.5:
        function |= {"parameters": _loose_schema(rng), "strict": False}
    if path == MESSAGES:
        body: Json = {"system": system, "messages": asked}
        tools = {"tools": [{"name": "look_up", "input_schema": function["parameters"]}], "tool_choice": {"type": "any"}}
    elif path == RESPONSES:
        body = {"instructions": system, "input": asked, "truncation": "auto", "top_logprobs": 2}
        grouped = {"type": "namespace", "name": "words", "tools": [{"type": "function", **function}]}
        tools = {"tools": [grouped, {"type": "web_search"}], "tool_choice": "required"}
    else:
        body = {"messages": [{"role": "system", "content": system}, *asked], "logprobs": True, "top_logprobs": 2}
        tools = {"tools": [{"type": "function", "function": function}], "tool_choice": rng.choice(["auto", "required"])}
    return body | tools if rng.random() < 0.25 else body
