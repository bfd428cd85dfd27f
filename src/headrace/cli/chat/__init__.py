"""`headrace chat`."""
