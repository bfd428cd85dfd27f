"""The HTTP server and the batch runner, in front of an engine in a second process."""
