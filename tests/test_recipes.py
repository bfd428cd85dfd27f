"""docs/recipes.md on real weights.

The four libraries are slow to install, and hold back a package that OpenAI's client needs. So only `make recipes`
installs them and runs their recipes. Without them, requests of the shapes that they send are replayed.
"""

import csv
import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
from datetime import date
from pathlib import Path

import pydantic
import pytest
from support.checkpoints import SMOL
from support.commands import headrace
from support.servers import Server

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text()
LIBRARIES = ("instructor", "pydantic_ai", "litellm", "dspy")
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"


def command(verb):
    """The page's, without the program's name."""
    return shlex.split(re.search(rf"^headrace ({verb} .*)", PAGE.replace("\\\n", ""), re.M)[1])


@pytest.fixture(scope="module")
def page_server(real):
    if not all(map(importlib.util.find_spec, LIBRARIES)):
        pytest.skip("`make recipes` installs the libraries")
    _, model, *flags = command("serve")
    with Server(real(model), *flags) as server:
        yield server


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_s_recipe(page_server, tmp_path, library):
    (code,) = (block for block in re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S) if library in block)
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "DSPY_CACHEDIR": str(tmp_path)}
    program = [sys.executable, "-c", code.replace("http://127.0.0.1:8000", page_server.url)]
    result = subprocess.run(program, capture_output=True, text=True, env=os.environ | offline, timeout=300)
    assert result.stdout.endswith("Ada 36\n"), result.stdout + result.stderr


class Person(pydantic.BaseModel, extra="forbid"):
    name: str
    age: int


CLOSED = Person.model_json_schema()
OPEN = {key: CLOSED[key] for key in ("properties", "required", "type")}
ASKED = [{"role": "user", "content": "Ada is 36 years old."}]
RESULT_TOOL = {"name": "final_result", "description": "The final response", "parameters": CLOSED, "strict": True}
# As instructor 1.18, Pydantic AI 2.84, LiteLLM 1.115 and DSPy 3.5 send them.
SHAPES = {
    "instructor": {
        "messages": ASKED,
        "tools": [{"type": "function", "function": {"name": "Person", "description": "A person", "parameters": OPEN}}],
        "tool_choice": {"type": "function", "function": {"name": "Person"}},
    },
    "pydantic_ai, chat": {
        "messages": ASKED,
        "tools": [{"type": "function", "function": RESULT_TOOL}],
        "tool_choice": "required",
    },
    "pydantic_ai, responses": {
        "input": ASKED,
        "tools": [{"type": "function", **RESULT_TOOL}],
        "tool_choice": "required",
    },
    "litellm": {
        "messages": ASKED,
        "response_format": {"type": "json_schema", "json_schema": {"name": "Person", "schema": CLOSED, "strict": True}},
    },
    "dspy": {
        "instructions": "Given the fields `text`, produce the fields `name`, `age`.",
        "input": [{"role": "user", "content": [{"type": "input_text", "text": ASKED[0]["content"]}]}],
        "text": {"format": {"type": "json_schema", "name": "Outputs", "schema": CLOSED, "strict": True}},
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_library_s_request_gives_one_valid_record(smol_server, shape):
    body = SHAPES[shape] | {"temperature": 0}
    if "input" in body:
        (item,) = smol_server.post(RESPONSES, **body, max_output_tokens=100)["output"]
        record = item.get("arguments") or item["content"][0]["text"]
    else:
        message = smol_server.post(CHAT, **body, max_tokens=100)["choices"][0]["message"]
        (record,) = [call["function"]["arguments"] for call in message.get("tool_calls", [])] or [message["content"]]
    assert Person.model_validate_json(record).age == 36


def test_a_model_cannot_copy_a_date_that_does_not_exist(smol_server):
    schema = {"type": "object", "properties": {"date": {"type": "string", "format": "date"}}, "required": ["date"]}
    reply = smol_server.post(
        CHAT,
        messages=[{"role": "user", "content": "Copy this date: 2023-02-29"}],
        response_format={"type": "json_schema", "json_schema": {"schema": schema, "strict": True}},
        temperature=0,
    )
    assert date.fromisoformat(json.loads(reply["choices"][0]["message"]["content"])["date"]).year == 2023


def test_labelling_a_file(real, smol_server, tmp_path, monkeypatch):
    """On the smaller model, whose server is running already."""
    monkeypatch.chdir(tmp_path)
    Path("reviews.csv").write_text('id,review,label\n1,"Lovely, I adore it.",Positive\n2,Awful. It broke.,Negative\n')
    verb, _, *flags = command("run-batch")
    assert headrace(verb, real(SMOL), *flags, "--quantization", "int8", "--kv-cache-tokens", 1024)[0] == 0
    rows = list(csv.DictReader(Path("labelled.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["id"], row["label"]) for row in rows] == [("1", "Positive"), ("2", "Negative")]
    for row in rows:
        system = flags[flags.index("--system") + 1]
        messages = [{"role": "system", "content": system}, {"role": "user", "content": row["review"]}]
        (expected,) = smol_server.post("/classify", messages=messages, labels=["Positive", "Negative"])["data"]
        probs = [float(row["probs.Positive"]), float(row["probs.Negative"])]
        assert (row["model_label"], probs) == (expected["label"], expected["probs"])
