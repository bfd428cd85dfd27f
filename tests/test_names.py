"""A family is named only in models/, and a dialect's markers only in text/dialects/."""

import ast
import re
from pathlib import Path

import pytest

import headrace
from headrace.models.registry import BY_MODEL_TYPE, GGUF_ARCHITECTURES
from headrace.text.dialects.registry import DIALECTS

PACKAGE = Path(headrace.__file__).parent
# Words that hold a family's name and are not a question about the family.
ALLOWED = re.compile(
    r"Qwen/[\w.-]+"  # an example in a help text
    r"|qwen_type|rope_gpt_neox"  # TensorRT-LLM's own words
    r"|is_original_qwen3_reranker"  # an override in vLLM's scripts, which any family may have
    r"|sentence_[\w-]+_config\.json|sbert_ce_\w+"  # sentence-transformers' own, which serve any family
    r"|o?llama\.cpp|[oO]llama|OLLAMA|exllama"
)
# GGUF, transformers and the tokenizers library name their kinds of tokenizer after families.
TOKENIZERS = {
    f"text/{name}.py"
    for name in ("gguf_tokenizer", "split_patterns", "tokenizer_files", "vocabularies", "vocabulary_files")
}


def code_of(path):
    """Without comments and docstrings, which may say what was measured on which model."""
    if path.suffix != ".py":
        return path.read_text()
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


@pytest.fixture(scope="module")
def sources():
    paths = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".js", ".html")]
    return {path.relative_to(PACKAGE).as_posix(): code_of(path) for path in paths}


def test_nothing_outside_models_names_a_family(sources):
    stems = {re.match(r"\D+", name)[0] for name in (*BY_MODEL_TYPE, *GGUF_ARCHITECTURES)}
    pattern = re.compile("|".join(sorted(stems)), re.IGNORECASE)
    naming = {name for name, code in sources.items() if pattern.search(ALLOWED.sub("", code))}
    assert {name for name in naming if not name.startswith("models/")} <= TOKENIZERS


def test_nothing_outside_models_asks_for_the_model_type(sources):
    asking = {name for name, code in sources.items() if re.search(r"(get\(|\[)'model_type'[,)\]]", code)}
    # LLaVA's vision_config and sentence-transformers' files have a model_type too.
    assert asking == {"models/registry.py", "models/towers/llava.py", "loading/sentence_files.py"}


@pytest.mark.parametrize("marker", sorted({marker for dialect in DIALECTS.values() for marker in dialect.markers}))
def test_a_marker_is_spelled_in_one_file(sources, marker):
    """One that is joined from others, as Harmony's are, is spelled in none."""
    names = [name for name, code in sources.items() if marker in code]
    assert len(names) <= 1
    assert all(name.startswith("text/dialects/") for name in names)


def test_each_gguf_architecture_names_a_model_type_that_runs():
    assert {architecture.model_type for architecture in GGUF_ARCHITECTURES.values()} <= BY_MODEL_TYPE.keys()
