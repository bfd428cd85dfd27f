"""`headrace generate`."""

import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

import headrace
from headrace.cli import standard_input
from headrace.cli.flags import ModelArgument, engine_flags, sampling_flags
from headrace.cli.generation import LoraOption, SystemOption, adapter_request, report_cut, with_defaults
from headrace.cli.terminal_text import tell, write
from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.core.outputs import CompletionOutput
from headrace.core.sampling_params import SamplingParams
from headrace.text.attachments import LocatedPart

_MEDIUM_HELP = "{}'s file or URL, to go before the prompt in a user's message. It may be repeated."
_STDIN_HELP = "Wait for standard input, or never read it. Default: add it to --prompt if it is a file or a pipe."


@engine_flags
@sampling_flags
def generate(
    model: ModelArgument,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="The prompt. Default: standard input.")] = None,
    as_chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a user's message, not as raw text.")
    ] = False,
    system: SystemOption = None,
    lora: LoraOption = None,
    image: Annotated[list[str] | None, typer.Option(help=_MEDIUM_HELP.format("An image"))] = None,
    video: Annotated[list[str] | None, typer.Option(help=_MEDIUM_HELP.format("A video"))] = None,
    audio: Annotated[list[str] | None, typer.Option(help=_MEDIUM_HELP.format("A sound"))] = None,
    stdin: Annotated[bool | None, typer.Option(help=_STDIN_HELP, show_default=False)] = None,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Continue a prompt, and stream the text to standard output."""
    started, params = time.monotonic(), SamplingParams(**sampling)
    parts = [*_parts("image", image), *_parts("video", video), *_parts("audio", audio)]
    is_typed = sys.stdin is not None and sys.stdin.isatty()
    if stdin is None and prompt is None:
        stdin = not (parts and is_typed)
    if stdin:
        if is_typed:
            tell("Type the prompt, and end it with Ctrl-D.")
        prompt = _joined(prompt, standard_input.read_all())
    if not (prompt or parts):
        raise RequestError("The prompt is empty. Give one with --prompt or on standard input.")
    adapter = adapter_request(lora, engine)
    with headrace.LLM(model, **engine) as llm:
        llm.get_tokenizer()
        params = with_defaults(params, llm)
        if stdin is None and (piped := standard_input.read_if_given(started)).strip():  # the load was time to write
            tell(f"headrace: The prompt is followed by {len(piped)} characters of standard input. See --no-stdin.")
            prompt = _joined(prompt, piped)
        if as_chat or system or parts or not prompt:
            asked = {"role": "user", "content": [*parts, *filter(None, [prompt])] if parts else prompt}
            opening = [{"role": "system", "content": system}] if system else []
            deltas = llm.stream_chat([*opening, asked], params, lora_request=adapter)
        else:
            deltas = llm.stream(prompt, params, lora_request=adapter)
        _print_completions(deltas, params)


def _joined(prompt: str | None, piped: str) -> str:
    return "\n\n".join(filter(None, (prompt, piped)))


def _parts(modality: str, names: list[str] | None) -> list[LocatedPart]:
    """A file that is missing is refused before the model loads."""
    parts = []
    for name in names or ():
        is_url = name.lower().startswith(("http://", "https://", "data:", "file:"))
        if not is_url and not os.path.exists(os.path.expanduser(name)):
            raise RequestError(f"--{modality} names {show(name)}, which does not exist. Check the path.")
        parts.append(LocatedPart({modality: name if is_url else Path(name)}, f"--{modality} {show(name)}"))
    return parts


def _print_completions(deltas: Iterable[CompletionOutput], params: SamplingParams) -> None:
    """The first as it comes, and then the others, each after a blank line."""
    received: list[list[CompletionOutput]] = [[] for _ in range(params.n)]
    for delta in deltas:
        received[delta.index].append(delta)
        if not delta.index:
            write(delta.text)
    write("".join("\n\n" + "".join(delta.text for delta in later) for later in received[1:]) + "\n")
    for number, completion in enumerate(received, 1):
        if completion and completion[-1].finish_reason == "length":
            num_tokens = sum(len(delta.token_ids) for delta in completion)
            report_cut(f"Completion {number}" if params.n > 1 else "The text", num_tokens, params)
