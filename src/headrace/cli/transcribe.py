"""`headrace transcribe`."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.cli.flags import ModelArgument, dataclass_flags, engine_flags
from headrace.core.checks import Checker
from headrace.core.errors import HeadraceError, OptionError, RequestError
from headrace.core.log import logger
from headrace.core.transcript import TranscriptionParams


@engine_flags
@dataclass_flags(TranscriptionParams, "settings", "Transcription")
def transcribe(
    model: ModelArgument,
    files: Annotated[list[Path], typer.Argument(help="Sounds or videos, of any length. - is standard input.")],
    form: Annotated[
        str, typer.Option("--format", "--response-format", "-f", help="text, srt, vtt, json or verbose_json.")
    ] = "text",
    output_dir: Annotated[
        Path | None, typer.Option("--output-dir", "-o", help="Write a file here for each. Default: standard output.")
    ] = None,
    *,
    settings: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Write down what is said in sound files, as text or as subtitles."""
    from headrace.api.local_engine import LocalEngine
    from headrace.api.transcribing import run_local
    from headrace.core.progress import progress_bar
    from headrace.frontend.transcription import Transcriber, Transcription
    from headrace.text.transcript_formats import FORMATS

    chosen = FORMATS[Checker(OptionError).choice("--format", form, FORMATS)]
    params = replace(TranscriptionParams(**settings), timestamps=chosen.has_times)
    for file in files:
        if str(file) != "-" and (file.is_dir() or not file.exists()):
            raise OptionError(f"There is no file {file}. Check the name.")
    if output_dir is None and len(files) > 1 and form in ("srt", "vtt"):
        raise OptionError(f"The subtitles of {len(files)} files need a file each. Add --output-dir.")
    outputs = _output_paths(files, output_dir, chosen.suffix) if output_dir else None
    indices: dict[Transcription, int] = {}
    unprinted: dict[int, str] = {}
    failed: list[int] = []

    def opened() -> Iterator[Transcription]:
        """A file that cannot be read does not stop the others."""
        for index, file in enumerate(files):
            try:
                transcription = transcriber.open(str(file), sys.stdin.buffer.read() if str(file) == "-" else file)
            except RequestError as error:
                logger.error("%s", error)
                failed.append(index)
                advance(1)
                continue
            indices[transcription] = index
            yield transcription

    local = LocalEngine(model, engine)
    try:
        transcriber = Transcriber(local.inputs, params)
        with progress_bar("Transcribing", len(files)) as advance:
            for transcription in run_local(local, opened(), advance):
                index, content = indices.pop(transcription), chosen.write(transcription.result())
                if outputs:
                    _write(outputs[index], content)
                else:
                    unprinted[index] = content
    finally:
        local.close()
        # After the bar, which would draw over them.
        sys.stdout.writelines(unprinted[index] for index in sorted(unprinted))
    if failed:
        raise HeadraceError(f"{len(failed)} of {len(files)} files could not be read, such as {files[failed[0]]}.")


def _output_paths(files: list[Path], folder: Path, suffix: str) -> list[Path]:
    """Each has its file's name, with `suffix` in place of the extension unless that would make two alike."""
    stems = Counter(file.stem for file in files)
    names = ["stdin" if str(file) == "-" else file.stem if stems[file.stem] == 1 else file.name for file in files]
    paths = [Path(os.path.realpath(folder / (name + suffix))) for name in names]
    path, count = Counter([*paths, *{Path(os.path.realpath(file)) for file in files}]).most_common(1)[0]
    if count > 1:
        raise OptionError(f"Two of the files or their transcripts would both be {path}. Transcribe them apart.")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise OptionError(f"Cannot write in {folder}. Name another --output-dir.")
    return paths


def _write(path: Path, content: str) -> None:
    from headrace.core.whole_files import write_whole

    try:
        write_whole(path, [content.encode()])
    except OSError as error:
        raise HeadraceError(f"Cannot write {path}: {error.strerror}. Make room, or name another folder.") from None
