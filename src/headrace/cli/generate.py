"""`headrace generate` and `headrace chat`."""

import contextlib
import io
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, cast

import typer

import headrace
from headrace.cli.flags import ModelArgument, engine_flags, sampling_flags
from headrace.core.errors import GenerationError, RequestError
from headrace.core.lora_request import LoRARequest
from headrace.core.outputs import CompletionOutput
from headrace.core.sampling_params import SamplingParams
from headrace.core.text_files import decode_text, open_text, text_lines

SystemOption = Annotated[str | None, typer.Option(help="A system message to begin the conversation with.")]
LoraOption = Annotated[str | None, typer.Option(help="The folder or hub name of a PEFT adapter to use.")]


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
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Continue a prompt, and stream the text to standard output."""
    params = SamplingParams(**sampling)
    if prompt is None:
        if sys.stdin.isatty():
            print("Type the prompt, and end it with Ctrl-D.", file=sys.stderr)
        prompt = decode_text(sys.stdin.buffer.read(), "Standard input", RequestError).removesuffix("\n")
    if not prompt:
        raise RequestError("The prompt is empty. Give one with --prompt or on standard input.")
    adapter = _adapter(lora, engine)
    with headrace.LLM(model, **engine) as llm:
        llm.get_tokenizer()
        if as_chat or system:
            deltas = llm.stream_chat(
                [*_opening(system), {"role": "user", "content": prompt}], params, lora_request=adapter
            )
        else:
            deltas = llm.stream(prompt, params, lora_request=adapter)
        _print_completions(deltas, params.n)


@engine_flags
@sampling_flags
def chat(
    model: ModelArgument,
    system: SystemOption = None,
    lora: LoraOption = None,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Talk with a model. /clear forgets the conversation; /exit or Ctrl-D ends it; Ctrl-C cuts a reply short."""
    params = SamplingParams(**sampling)
    if params.n != 1:
        raise RequestError(
            f"--n is {params.n}, but a conversation has one reply at a time. Use `headrace generate --chat`."
        )
    adapter = _adapter(lora, engine)
    with headrace.LLM(model, **engine) as llm:
        # These fail now if they would later.
        llm.get_tokenizer().apply_chat_template([{"role": "user", "content": "?"}])
        llm.stream("?", params, lora_request=adapter).close()
        history = _opening(system)
        for line in _user_lines():
            if line == "/clear":
                history = _opening(system)
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = _print_reply(llm.stream_chat(asked, params, lora_request=adapter))
            except (RequestError, GenerationError) as error:
                print(f"error: {error} /clear begins a new conversation.", file=sys.stderr)
            else:
                history = [*asked, {"role": "assistant", "content": reply}]


def _adapter(path: str | None, engine: dict[str, Any]) -> LoRARequest | None:
    engine["enable_lora"] |= path is not None
    return None if path is None else LoRARequest(path, 1, path)


def _opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _user_lines() -> Iterator[str]:
    try:
        lines = _typed_lines() if sys.stdin.isatty() else open_text(cast(io.BufferedReader, sys.stdin.buffer))
        for _, line in text_lines(lines):
            if line.strip() in ("/exit", "/quit"):
                return
            yield line.strip()
    except UnicodeDecodeError:
        raise RequestError("Standard input is not UTF-8 text. Convert it, or check the terminal's encoding.") from None


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")


def _print_reply(deltas: Iterable[CompletionOutput]) -> str:
    pieces = []
    with contextlib.suppress(KeyboardInterrupt):
        for delta in deltas:
            pieces.append(delta.text)
            print(delta.text, end="", flush=True)
    print(flush=True)
    return "".join(pieces)


def _print_completions(deltas: Iterable[CompletionOutput], count: int) -> None:
    """The first as it comes, and then the others, each after a blank line."""
    later: list[list[str]] = [[] for _ in range(count - 1)]
    for delta in deltas:
        if delta.index:
            later[delta.index - 1].append(delta.text)
        else:
            print(delta.text, end="", flush=True)
    print("".join("\n\n" + "".join(pieces) for pieces in later), flush=True)
