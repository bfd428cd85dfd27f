"""`headrace quantize` and `headrace quality`."""

import json
import signal
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.cli.flags import ModelArgument, dataclass_flags, engine_flags
from headrace.core.errors import OptionError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.text_files import MAX_CORPUS_BYTES, read_text
from headrace.quantizer.options import QuantizeOptions

_MAX_TOKEN_CHARACTERS = 64  # on average: only as much text is tokenised as could be needed


@dataclass_flags(QuantizeOptions, "settings", "Quantisation")
def quantize(
    model: ModelArgument,
    out: Annotated[str, typer.Argument(help="The folder to make.")],
    *,
    settings: dict[str, Any],
) -> None:
    """Write a quantised copy of a model as compressed-tensors, which transformers reads too."""
    from headrace.quantizer import run

    options = QuantizeOptions(**settings)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the half-written folder is removed
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    run.quantize(model, out, options)
    logger.info("Wrote %s. `headrace quality` with --reference %s shows what it has cost.", out, model)


@engine_flags
def quality(
    model: ModelArgument,
    text: Annotated[Path, typer.Option(help="The text to score.", show_default=False)],
    reference: Annotated[str | None, typer.Option(help="The model to run in float32. Default: MODEL itself.")] = None,
    tokens: Annotated[int, typer.Option(min=2, help="How much of the text to read, from its start.")] = 4096,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    *,
    engine: dict[str, Any],
) -> None:
    """Compare a model's predictions with float32's: perplexity, KL divergence, top-1 agreement and drift."""
    from headrace.loading.model import Model
    from headrace.tools.quality import STEP_TOKENS, measure

    content = read_text(text.expanduser(), OptionError, MAX_CORPUS_BYTES).strip()[: _MAX_TOKEN_CHARACTERS * tokens]
    options = EngineOptions.from_keywords({"model": model, **engine, "speculative_config": None})
    exact = replace(options, dtype="float32", quantization=None, kv_cache_dtype="auto")
    if reference:
        exact = replace(exact, model=reference, revision=None, load_format="auto")
    models = Model(options), Model(exact)
    if (tokenizer := models[0].tokenizer or models[1].tokenizer) is None:
        raise OptionError(f"{model} has no tokenizer to read {text} with. Name one with --tokenizer.")
    token_ids = tokenizer.encode(content, add_special_tokens=False)[:tokens]
    length = min(
        options.max_model_len or 4096, options.kv_cache_tokens or tokens, *(one.max_model_len for one in models)
    )
    if not (windows := [window for window in tokenizer.windows(token_ids, length) if len(window) > 1]):
        raise OptionError(f"{text} gives {len(token_ids)} tokens in a context of {length}. Scoring needs two or more.")
    for one in models:
        one.options.kv_cache_tokens, one.options.max_num_batched_tokens = len(windows[0]), STEP_TOKENS
    result = measure(*models, windows)
    if not reference and options.load_format != "dummy" and models[1].open_checkpoint().scheme.method:
        logger.warning(
            "%s is compared with its own weights. Name the original as --reference to see their cost.", model
        )
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print(f"Tokens scored    {result.num_tokens}")
    print(f"Perplexity       {result.perplexity:.3f} (reference {result.reference_perplexity:.3f})")
    print(f"KL divergence    {result.kl_divergence:.5f}")
    print(f"Top-1 agreement  {result.top1_agreement:.2%}")
    print(f"Drift            {result.drift:.4f}")
