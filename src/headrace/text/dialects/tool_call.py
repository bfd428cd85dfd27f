"""The markers around a call, which several dialects share."""

OPENING, CLOSING = "<tool_call>", "</tool_call>"
