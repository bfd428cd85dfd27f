"""What the layers of an Ollama model add to its GGUF file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.core.errors import ModelError, RequestError
from headrace.core.log import logger
from headrace.text.tokenizer import Tokenizer
from headrace.weights.ollama import Manifest

_USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_last_n": 64}  # Ollama's
_NEW_NAMES = {"repeat_penalty": "repetition_penalty"}
# These say how Ollama's runner uses the machine, or what it does with a full context.
_WITHOUT_EFFECT = """
    num_ctx num_keep num_batch num_gpu num_gqa main_gpu num_thread numa low_vram f16_kv use_mmap use_mlock
    draft_num_predict penalize_newline
"""


def weights_blob(manifest: Manifest) -> Path:
    """It raises for a model whose results Headrace cannot give."""
    blobs, problem = manifest.blobs("model"), None
    if manifest.config.get("remote_host"):
        problem = "runs on another host, so its weights are not here. Name a model that has been downloaded"
    elif len(blobs) != 1:
        problem = "is not stored as one GGUF file. Name its original on the hub"
    elif manifest.blobs("adapter"):
        problem = "has an ADAPTER layer, which Headrace cannot apply. Load its base, with the PEFT adapter as a LoRA"
    if problem:
        raise ModelError(f"Ollama's {manifest.name} {problem}.")
    return blobs[0]


def use_template(manifest: Manifest, tokenizer: Tokenizer) -> None:
    """Like Ollama, it prefers the GGUF file's own chat template where that knows of tools or thoughts."""
    from headrace.text.chat_template import compile_template
    from headrace.text.go_template import to_jinja

    own, source = tokenizer.chat_template or "", manifest.template
    if not source or manifest.config.get("renderer"):  # which is code of Ollama's that follows the model's own template
        return
    if "tools" in own or "think" in own:
        logger.info("%s is prompted by its GGUF file's chat template, and not by its TEMPLATE.", manifest.name)
        return
    try:
        compile_template(translated := to_jinja(source))
    except (ValueError, RequestError) as error:
        instead = "Its GGUF file's chat template is used" if own else "Give it another with the option chat_template"
        logger.warning("The TEMPLATE of %s cannot be read: %s. %s.", manifest.name, str(error).rstrip("."), instead)
    else:
        tokenizer.use_chat_templates({"default": translated})


def generation_config(manifest: Manifest, own: Mapping[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The GGUF file's `own`, with the Modelfile's parameters over it."""
    given = {name: value for name, value in manifest.parameters.items() if name not in _WITHOUT_EFFECT.split()}
    config = {**own, **_USUAL_SAMPLING} | {_NEW_NAMES.get(name, name): value for name, value in given.items()}
    if config.pop("mirostat", 0):
        logger.info("The mirostat of %s is ignored, as Ollama now ignores it.", manifest.name)
    if config["top_p"] == 0:  # which keeps only the likeliest token
        config |= {"top_p": 1.0, "top_k": 1}
    if not isinstance(limit := config.pop("num_predict", 0), int) or limit > 0:
        config["max_new_tokens"] = limit
    stops = config.pop("stop", None) or []
    stops = [stop for stop in (stops if isinstance(stops, list) else [stops]) if stop != ""]
    # A special token leaves no text in which to find it, so it has to end the reply as a token.
    markers = [stop for stop in stops if tokenizer is not None and tokenizer.has_added_token(str(stop))]
    if tokenizer is not None:
        config["eos_token_id"] = [*own["eos_token_id"], *tokenizer.convert_tokens_to_ids(markers)]
    return config | {"stop_strings": [stop for stop in stops if stop not in markers] or None}
