"""The markers around a call, which several dialects share."""

OPENING, CLOSING = "<tool_call>", "</tool_call>"
LIST_OPENING, LIST_CLOSING = "<|tool_call|>", "<|/tool_call|>"  # around a JSON list of calls
