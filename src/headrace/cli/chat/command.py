"""The command's flags, and the choice between a model in this process and one on a server."""

import sys
from contextlib import ExitStack
from typing import Annotated, Any

import typer

from headrace.cli.chat.client import ChatClient
from headrace.cli.chat.session import Session
from headrace.cli.flags import OptionalModelArgument, engine_flags, sampling_flags
from headrace.cli.generation import LoraOption, SystemOption, adapter_request
from headrace.core.errors import OptionError, RequestError
from headrace.core.options import EngineOptions
from headrace.core.sampling_params import SamplingParams


@engine_flags
@sampling_flags
def chat(
    model: OptionalModelArgument = None,
    system: SystemOption = None,
    lora: LoraOption = None,
    url: Annotated[str | None, typer.Option(help="Talk to the server at this address, and load no model.")] = None,
    api_key: Annotated[str | None, typer.Option(help="That server's key.", envvar="HEADRACE_API_KEY")] = None,
    history: Annotated[bool, typer.Option(help="Keep what you type in a file, for the Up key in later chats.")] = True,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Talk with a model, here or on a server. /help lists the commands."""
    params = SamplingParams(**sampling)
    if params.n != 1:
        raise RequestError(
            f"--n is {params.n}, but a conversation has one reply at a time. Use `headrace generate --chat`."
        )
    with ExitStack() as stack:
        client: ChatClient
        if url:
            from headrace.cli.chat.remote import RemoteChat

            _refuse_local_flags(engine, lora)
            client = RemoteChat(url, model, api_key, params)
        elif model:
            from headrace.cli.chat.local import LocalChat

            client = LocalChat(model, params, adapter_request(lora, engine), engine)
            stack.callback(client.close)
        else:
            raise OptionError("No model is named. Give one, such as Qwen/Qwen3-0.6B, or a running server's --url.")
        session = Session(client, system, params)
        if sys.stdin.isatty():
            from headrace.cli.chat.editor import LineEditor

            session.run_typed(LineEditor(keeps_history=history).read)
        else:
            session.run_piped()


def _refuse_local_flags(engine: dict[str, Any], lora: str | None) -> None:
    given = [name for name, value in engine.items() if value != getattr(EngineOptions, name)] + ["lora"] * bool(lora)
    if given:
        flag = "--" + given[0].replace("_", "-")
        raise OptionError(f"{flag} is for a model that is loaded here. Leave it out, or leave --url out.")
