"""The text of a batch's input, before its format is known."""

import io
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from headrace.core.errors import OptionError
from headrace.core.text_files import LFS_SIGNATURE, MAX_CORPUS_BYTES, lfs_message, open_text, without_code_fence
from headrace.server import limits

NOT_UTF8 = "Save the file as UTF-8, or name its encoding, as with --input-encoding cp1252."
BAD_BYTE = re.compile("[\udc80-\udcff]")  # what a byte that is not UTF-8 is read as

_HEAD_CHARACTERS = 1 << 20
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or another zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook or document of Microsoft Office",
    b"PAR1\x15": "a Parquet file",
    b"ARROW1\x00": "an Arrow file",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"%PDF-": "a PDF document",
    b"{\\rtf": "a document in rich text",
}


class InputText:
    """A copy, since the input may be a pipe. A byte that is not UTF-8 is kept, so that its row fails alone.

    `name` stands for the file in messages.
    """

    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        self.name = name
        self._copy = tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape")  # noqa: SIM115
        self._copy.writelines(self._read(path, encoding))
        self._copy.seek(0)
        self.head = self._copy.read(_HEAD_CHARACTERS)
        if len(self.head) < _HEAD_CHARACTERS:  # nothing longer is pasted from a chat
            self.head = without_code_fence(self.head)

    def close(self) -> None:
        self._copy.close()

    def lines(self) -> Iterator[str]:
        """With their endings, for one reader at a time. Joined files each bring a byte-order mark, which is dropped."""
        self._copy.seek(0)
        for line in io.StringIO(self.head) if len(self.head) < _HEAD_CHARACTERS else self._copy:
            yield line.lstrip("\N{BYTE ORDER MARK}")

    def _read(self, path: Path, encoding: str | None) -> Iterator[str]:
        try:
            with path.open("rb") as file:
                self._check_signature(file.peek(len(LFS_SIGNATURE)))
                yield from self._bounded_lines(open_text(file, "surrogateescape", encoding))
        except UnicodeError as error:
            raise OptionError(f"{self.name} is not {encoding or 'Unicode'} text ({error}). Save it as UTF-8.") from None
        except OSError as error:
            raise OptionError(f"Cannot read {self.name}: {error.strerror}. Check --input-file.") from None

    def _check_signature(self, start: bytes) -> None:
        if start.startswith(LFS_SIGNATURE):
            raise OptionError(lfs_message(Path(self.name)))
        for signature, kind in _OTHER_FORMATS.items():
            if start.startswith(signature):
                raise OptionError(f"{self.name} is {kind}. Save its rows as CSV or JSON Lines, in UTF-8.")

    def _bounded_lines(self, text: io.TextIOWrapper) -> Iterator[str]:
        """A line that is too long is refused before all of it is in memory. A JSON list may well be one line."""
        is_list, num_bytes = False, 0
        for number, line in enumerate(iter(lambda: text.readline(limits.MAX_BODY_BYTES + 1), ""), 1):
            size = len(line.removesuffix("\n").encode(errors="surrogateescape"))
            is_list = is_list or (number == 1 and size > limits.MAX_BODY_BYTES and line.startswith("["))
            num_bytes += size
            if size > limits.MAX_BODY_BYTES and not (is_list and num_bytes <= MAX_CORPUS_BYTES):
                raise OptionError(
                    f"Line {1 if is_list else number} of {self.name} is longer than the limit of "
                    f"{MAX_CORPUS_BYTES if is_list else limits.MAX_BODY_BYTES} bytes. Put one request on each line."
                )
            yield line
