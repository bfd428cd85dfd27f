"""torch, transformers and the API clients take seconds to import, so only the fixtures that need them do."""

import atexit
import functools
import gc
import os
from pathlib import Path

import hypothesis
import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # torch's spinning threads would starve the other test process
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's would too, and spin after each of many small products
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["NO_PROXY"] = os.environ["no_proxy"] = os.environ.get("NO_PROXY", "") + ",127.0.0.1"

from huggingface_hub import constants as hub_constants
from support import templates
from support.hub import download_or_skip

from headrace import LLM
from headrace.core.collector import collector_paused

pytest_plugins = ["support.fast_tier"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make millions of objects that stay, and each full collection would take a second over them."""
    with collector_paused():
        try:
            return (yield)
        finally:
            gc.freeze()
            atexit.register(gc.unfreeze)  # or extension modules would report them as leaks


@pytest.fixture(scope="session", autouse=True)
def _weight_cache(tmp_path_factory):
    """Packed weights, chats' history and Ollama's models are not the user's own. Hub files stay in their cache."""
    os.environ["HF_HOME"] = hub_constants.HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["OLLAMA_MODELS"] = str(tmp_path_factory.mktemp("ollama"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in checkpoints.CONFIGS. Do not alter it."""
    from support import checkpoints

    return functools.cache(lambda name: checkpoints.write_tiny(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def qwen_copy(tiny, tmp_path):
    from support import checkpoints

    return checkpoints.copy_checkpoint(tiny("qwen2"), tmp_path / "a model é")


@pytest.fixture(scope="session")
def qwen(tiny):
    with LLM(tiny("qwen2"), kv_cache_tokens=8192) as llm:
        yield llm


@pytest.fixture(scope="session")
def real():
    """The cached folder of a hub model. Tests load that, so only this download uses the network."""
    return functools.cache(download_or_skip)


@pytest.fixture(scope="session")
def smol(real):
    from support.checkpoints import SMOL

    with LLM(real(SMOL), kv_cache_tokens=16384) as llm:
        yield llm


@pytest.fixture(scope="session", params=["cpu", "torch"])
def server(tiny, request):
    """A tiny Qwen whose template has JSON tool calls and reasoning."""
    from support.servers import Server

    with Server(
        tiny("qwen2"), "--chat-template", templates.JSON_CALLS, "--api-key", "k", "--backend", request.param, key="k"
    ) as running:
        yield running


@pytest.fixture(scope="session")
def smol_server(real):
    from support.checkpoints import SMOL
    from support.servers import Server

    with Server(real(SMOL), "--quantization", "int8", "--kv-cache-tokens", 16384) as running:
        yield running


@pytest.fixture(scope="session")
def slow_model(tmp_path_factory):
    """Flags for a model that needs no download, and is slow enough to be caught in the middle of a request."""
    from support import checkpoints

    folder = checkpoints.write_tiny(tmp_path_factory.mktemp("slow"), "qwen2", max_position_embeddings=100_000)
    checkpoints.edit_json(
        folder / "config.json", hidden_size=384, intermediate_size=2048, num_hidden_layers=4, layer_types=None
    )
    return folder, "--load-format", "dummy", "--num-threads", 1, "--speculative-config.method=none"


@pytest.fixture(scope="session")
def published():
    """Published configs and templates, which are other people's work and so not in this repository."""
    if not (folder := os.environ.get("HEADRACE_TEST_DATA")):
        pytest.skip("HEADRACE_TEST_DATA does not name a folder of published configs and templates")
    return Path(folder)
