"""A file of requests in, a file of replies out: `headrace run-batch`, and OpenAI's Files and Batches APIs."""
