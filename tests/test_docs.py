"""The manual's examples, run in a folder where tiny models stand under the names that they use."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

import httpx
import pytest
import typer
from PIL import Image
from support.adapters import write_adapter
from support.checkpoints import write_tiny
from support.commands import command_line
from support.gguf_files import write_gguf
from support.scoring import PROSE
from support.seeded_whisper import babble, wav, write_whisper
from support.servers import wait_for
from support.vision import write_vision_model

from headrace import SamplingParams
from headrace.cli.main import app
from headrace.core.options import EngineOptions
from headrace.server.options import ServerOptions

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md")))}
RECIPES = "recipes.md"  # test_recipes.py runs these, which need real weights
OTHER_PROGRAMS = ("docker", "export", "lm_eval", "make", "pip", "python", "ray")
ELSEWHERE = re.compile("cuda|--ray-address|mychip")  # these need a GPU, a cluster or a chip, so are only parsed


def examples(page):
    """Each Python block, and each command of a shell block."""
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            yield ["python", code]
        else:
            commands = (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines())
            yield from (words for words in commands if words and words[0] not in OTHER_PROGRAMS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("manual"), "".join(page.read_text() for page in PAGES.values())
    model = write_tiny(folder / "MODEL", "qwen2", hidden_size=96, intermediate_size=128, max_position_embeddings=32768)
    gguf, _ = write_gguf(model, tmp_path_factory.mktemp("gguf"))
    adapter = write_adapter(model, folder / "adapter")[0].lora_path
    links = dict.fromkeys(re.findall(r"\b(?:HuggingFaceTB|EleutherAI|Qwen)/[\w.-]+", text), model)
    links |= dict.fromkeys(("model-Q4_K_M.gguf", "path/to/model-Q4_K_M.gguf"), gguf) | {"owner/name": adapter}
    write_vision_model(vision := tmp_path_factory.mktemp("vision"), "idefics3")
    Image.new("RGB", (40, 30), "teal").save(folder / "photo.jpg")
    links["HuggingFaceTB/SmolVLM-256M-Instruct"] = vision
    links["openai/whisper-small"] = write_whisper(folder / "whisper")
    for name in ("talk.wav", "call.wav"):
        (folder / name).write_bytes(wav(babble(name, 3)))
    for name, target in links.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target)
    shutil.copytree(model, folder / "checkpoints" / "step-100")
    for name in ("sql", "law"):
        shutil.copytree(adapter, folder / "adapters" / name)
    for name in ("sample.txt", "other.txt", "prompts.txt"):
        (folder / name).write_text(PROSE)
    (folder / "requests.jsonl").write_text('{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "A"}}')
    (folder / "reviews.csv").write_text('id,review\n1,"Oslo was cold, but lovely."\n')
    (folder / "schema.json").write_text('{"properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}')
    return folder


def start_server(words, port, stack, **process):
    server = stack.enter_context(subprocess.Popen(command_line(*words[1:], "--port", port), **process))
    stack.callback(server.kill)

    def is_up():
        assert server.poll() is None, words
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    wait_for(is_up)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if any(examples(page)) and name != RECIPES])
def test_the_examples_run(folder, name):
    process = {"cwd": folder, "env": os.environ | {"HF_HUB_OFFLINE": "1"}, "stdin": subprocess.DEVNULL}
    port = None
    with ExitStack() as servers:
        for words in examples(PAGES[name]):
            words = [word.replace(":8000", f":{port}") for word in words]
            if words[0] == "headrace" and ELSEWHERE.search(" ".join(words)):
                typer.main.get_command(app).commands[words[1]].make_context(words[1], words[2:])
            elif words[:2] == ["headrace", "serve"]:
                servers.close()
                with socket.create_server(("127.0.0.1", 0)) as free:
                    port = free.getsockname()[1]
                start_server(words, port, servers, **process)
            elif words[0] != "curl" or shutil.which("curl"):
                program = {"headrace": command_line(), "python": [sys.executable, "-c"], "curl": ["curl", "-sSf"]}
                result = subprocess.run([*program[words[0]], *words[1:]], capture_output=True, timeout=120, **process)
                assert result.returncode == 0, (words, result.stderr.decode())


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / path if path else PAGES[name]
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="replace"), re.M)  # it may be a picture
        assert anchor in ["", *(re.sub(r"[^\w -]", "", one).replace(" ", "-").lower() for one in headings)], path


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/(\w+\.md)\)", PAGES["README.md"].read_text())) == PAGES.keys() - {
        "README.md",
        "CHANGELOG.md",
    }


@pytest.mark.parametrize("options", [EngineOptions, SamplingParams, ServerOptions])
def test_every_option_is_in_the_manual(options):
    text = "".join(page.read_text() for page in PAGES.values()).replace("`--", "`").replace("-", "_")
    assert [field.name for field in fields(options) if f"`{field.name}`" not in text] == []
