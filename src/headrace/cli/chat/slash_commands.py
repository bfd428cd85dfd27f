"""What a line that begins with a slash may ask of the chat itself."""

from headrace.core.checks import closest

COMMANDS = {
    "/help": ("", "Show this list."),
    "/clear": ("", "Forget the conversation. The system message stays."),
    "/system": ("[TEXT]", 'Show or set the system message. /system "" removes it.'),
    "/image": ("FILE [TEXT]", "Attach an image's file or URL to TEXT, or to the next message."),
    "/exit": ("", "End the chat, as Ctrl-D does."),
}
_OTHER_NAMES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit"}
_KEYS = {
    "Enter": "Send the message. A paste is one message, however many lines it has.",
    "Alt-Enter": "Begin a new line.",
    "Up, Ctrl-R": "Recall or search for an earlier message.",
    "Ctrl-C": "Stop the reply, or empty the line.",
}


def parse(text: str) -> tuple[str, str] | None:
    """The command and its argument. Anything else is for the model, such as a path or Qwen's /no_think."""
    word, argument = (*text.split(maxsplit=1), "", "")[:2]
    name = _OTHER_NAMES.get(word, word)
    return (name, argument.strip()) if name in COMMANDS and (COMMANDS[name][0] or not argument) else None


def meant_by(text: str) -> str | None:
    """The command that the text's first word is probably a slip for."""
    word = (*text.split(maxsplit=1), "")[0]
    return closest(word.lower(), COMMANDS) if word.startswith("/") and word not in COMMANDS else None


def help_text() -> str:
    rows = {f"{name} {argument}": meaning for name, (argument, meaning) in COMMANDS.items()} | _KEYS
    return "\n".join(f"  {name:<20}{meaning}" for name, meaning in rows.items())
