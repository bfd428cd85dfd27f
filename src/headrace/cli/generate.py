"""`headrace generate` and `headrace chat`."""

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import headrace
from headrace.cli.flags import ModelArgument, engine_flags, sampling_flags
from headrace.core.checks import show
from headrace.core.errors import GenerationError, RequestError
from headrace.core.lora_request import LoRARequest
from headrace.core.outputs import CompletionOutput
from headrace.core.sampling_params import SamplingParams
from headrace.core.text_files import decode_text, open_text, text_lines
from headrace.text.attachments import LocatedPart

SystemOption = Annotated[str | None, typer.Option(help="A system message to begin the conversation with.")]
LoraOption = Annotated[str | None, typer.Option(help="The folder or hub name of a PEFT adapter to use.")]

_MEDIUM_HELP = "{}'s file or URL, to go before the prompt in a user's message. It may be repeated."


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
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Continue a prompt, and stream the text to standard output."""
    params = SamplingParams(**sampling)
    parts = [*_parts("image", image), *_parts("video", video), *_parts("audio", audio)]
    if prompt is None and not (parts and sys.stdin.isatty()):
        if sys.stdin.isatty():
            print("Type the prompt, and end it with Ctrl-D.", file=sys.stderr)
        prompt = decode_text(sys.stdin.buffer.read(), "Standard input", RequestError).removesuffix("\n")
    if not (prompt or parts):
        raise RequestError("The prompt is empty. Give one with --prompt or on standard input.")
    adapter = _adapter(lora, engine)
    with headrace.LLM(model, **engine) as llm:
        llm.get_tokenizer()
        params = _with_defaults(params, llm)
        if as_chat or system or parts or not prompt:
            asked = {"role": "user", "content": [*parts, *filter(None, [prompt])] if parts else prompt}
            deltas = llm.stream_chat([*_opening(system), asked], params, lora_request=adapter)
        else:
            deltas = llm.stream(prompt, params, lora_request=adapter)
        _print_completions(deltas, params)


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
        params = _with_defaults(params, llm)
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
                reply = _print_reply(llm.stream_chat(asked, params, lora_request=adapter), params)
            except (RequestError, GenerationError) as error:
                print(f"error: {error} /clear begins a new conversation.", file=sys.stderr)
            else:
                history = [*asked, {"role": "assistant", "content": reply}]


def _parts(modality: str, names: list[str] | None) -> list[LocatedPart]:
    """A file that is missing is refused before the model loads."""
    parts = []
    for name in names or ():
        is_url = name.lower().startswith(("http://", "https://", "data:", "file:"))
        if not is_url and not os.path.exists(os.path.expanduser(name)):
            raise RequestError(f"--{modality} names {show(name)}, which does not exist. Check the path.")
        parts.append(LocatedPart({modality: name if is_url else Path(name)}, f"--{modality} {show(name)}"))
    return parts


def _adapter(path: str | None, engine: dict[str, Any]) -> LoRARequest | None:
    engine["enable_lora"] |= path is not None
    return None if path is None else LoRARequest(path, 1, path)


def _with_defaults(params: SamplingParams, llm: "headrace.LLM") -> SamplingParams:
    """The generation config's values for the flags that were left out. Without one, max_tokens is unbounded."""
    usual, defaults = vars(SamplingParams()), vars(llm.get_default_sampling_params())
    left_out = [name for name in usual if name != "max_tokens" and getattr(params, name) == usual[name]]
    values = vars(params) | {name: defaults[name] for name in left_out}
    if params.max_tokens is not None:
        values["min_tokens"] = min(values["min_tokens"], params.max_tokens)
    return SamplingParams(**values)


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


def _print_reply(deltas: Iterable[CompletionOutput], params: SamplingParams) -> str:
    received = []
    with contextlib.suppress(KeyboardInterrupt):
        for delta in deltas:
            received.append(delta)
            print(delta.text, end="", flush=True)
    print(flush=True)
    _report_cut(received, params, "The reply")
    return "".join(delta.text for delta in received)


def _print_completions(deltas: Iterable[CompletionOutput], params: SamplingParams) -> None:
    """The first as it comes, and then the others, each after a blank line."""
    received: list[list[CompletionOutput]] = [[] for _ in range(params.n)]
    for delta in deltas:
        received[delta.index].append(delta)
        if not delta.index:
            print(delta.text, end="", flush=True)
    print("".join("\n\n" + "".join(delta.text for delta in later) for later in received[1:]), flush=True)
    for number, completion in enumerate(received, 1):
        _report_cut(completion, params, f"Completion {number}" if params.n > 1 else "The text")


def _report_cut(deltas: Sequence[CompletionOutput], params: SamplingParams, subject: str) -> None:
    if not deltas or deltas[-1].finish_reason != "length":
        return
    num_tokens = sum(len(delta.token_ids) for delta in deltas)
    if num_tokens == params.max_tokens:
        reason = ". Raise --max-tokens for more"
    elif params.max_tokens is None:
        reason = ", by the context, the KV cache or the model's max_new_tokens"
        reason += ". See --max-model-len, --kv-cache-tokens and --max-tokens"
    else:
        reason = ", where the context or the KV cache was full. See --max-model-len and --kv-cache-tokens"
    print(f"headrace: {subject} was cut after {num_tokens} tokens{reason}.", file=sys.stderr)
