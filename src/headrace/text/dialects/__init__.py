"""The ways in which models write their thoughts and tool calls, one to a file."""
