"""`headrace serve` and `headrace run-batch`. The server's libraries are imported only when one of them runs."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.cli.flags import OptionalModelArgument, dataclass_flags, engine_flags, sampling_flags
from headrace.core.errors import OptionError
from headrace.core.options import EngineOptions
from headrace.core.sampling_params import SamplingParams
from headrace.server.batch.options import BatchOptions
from headrace.server.options import IGNORED_SERVER_OPTIONS, ServerOptions, ServiceOptions

_MODELS_HELP = "Hub names such as Qwen/Qwen3-0.6B, folders or GGUF files. Default: all the models on this machine."
_MODEL_OPTION_HELP = "The model, as vLLM also takes it."
ModelOption = Annotated[str | None, typer.Option("--model", help=_MODEL_OPTION_HELP)]


@engine_flags
@dataclass_flags(ServerOptions, "server", "Server", ignored=IGNORED_SERVER_OPTIONS)
def serve(
    context: typer.Context,
    models: Annotated[list[str] | None, typer.Argument(help=_MODELS_HELP, show_default=False)] = None,
    model_option: Annotated[list[str] | None, typer.Option("--model", help=_MODEL_OPTION_HELP)] = None,
    *,
    server: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Serve models over OpenAI's, Anthropic's and Ollama's APIs, with a chat page."""
    from headrace.cli.served_models import plan_serving
    from headrace.server.main import serve as run_server

    run_server(plan_serving(context, models or model_option or [], engine, server))


@engine_flags
@sampling_flags
@dataclass_flags(ServiceOptions, "service", "Requests", ignored=IGNORED_SERVER_OPTIONS)
@dataclass_flags(BatchOptions, "batch", "Prompts and tables")
def run_batch(
    input_file: Annotated[
        Path,
        typer.Option("--input-file", "-i", help="Requests in OpenAI's batch format, or prompts in text, CSV or JSON."),
    ],
    output_file: Annotated[
        str,
        typer.Option(
            "--output-file", "-o", metavar="PATH", help="Appears when every line has its row. - is standard output."
        ),
    ],
    model: OptionalModelArgument = None,
    model_option: ModelOption = None,
    *,
    batch: dict[str, Any],
    service: dict[str, Any],
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Run a file of requests or prompts. After an interruption, the same command goes on where it stopped."""
    from headrace.server.batch import runner
    from headrace.server.batch.input_file import BatchFile

    chosen, unchosen = SamplingParams(**sampling), SamplingParams(max_tokens=None)
    defaults = {name: getattr(chosen, name) for name in sampling if getattr(chosen, name) != getattr(unchosen, name)}
    with contextlib.closing(BatchFile(input_file, defaults, BatchOptions(**batch))) as requests:
        engine_options = _engine_options(model or model_option or requests.named_model, engine)
        runner.run_batch(requests, output_file, engine_options, ServiceOptions(**service))


def _engine_options(model: str | None, flags: dict[str, Any]) -> EngineOptions:
    if not model:
        raise OptionError("No model is named. Give a hub name or a folder, such as Qwen/Qwen3-0.6B, after the command.")
    return EngineOptions.from_keywords({"model": model, **flags})
