"""Files that clients attach to a message. A model is shown those that are text."""

import base64
import binascii
import json
from urllib.parse import unquote_to_bytes

_UTF_16_MARKS = (b"\xff\xfe", b"\xfe\xff")


def show_document(text: str, **labels: str | None) -> str:
    attributes = "".join(f" {name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items() if value)
    return f"<document{attributes}>\n{text}\n</document>"


def decode_document(data: str) -> str:
    """From base64 or a data URL. The content decides whether it is text, since clients label it by guesswork.

    The messages of its errors follow the name of the field.
    """
    header, _, payload = data.partition(",") if data.startswith("data:") else (";base64", "", data)
    try:
        if header.endswith(";base64"):
            content = base64.b64decode("".join(payload.split()), validate=True)
        else:
            content = unquote_to_bytes(payload)
    except (binascii.Error, ValueError):
        raise ValueError("is neither base64 nor a data URL. Encode the file as one of those") from None
    try:
        text = content.decode("utf-16" if content.startswith(_UTF_16_MARKS) else "utf-8-sig")
    except UnicodeError:
        text = None
    if text is None or text.startswith("%PDF-") or "\0" in text:
        raise ValueError("is not a text file in UTF-8, and only text is supported. Send the file's text")
    return text
