"""Answers a question from some notes. It embeds, reranks and generates through one port.

headrace serve sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2 \\
    HuggingFaceTB/SmolLM2-360M-Instruct
python examples/rag.py "When does the ferry to Lundholm leave?"
"""

import argparse
import json
import urllib.request
from typing import Any

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"
NUM_CANDIDATES = 3
NOTES = [
    "The ferry to Lundholm leaves at 7:40 every morning.",
    "The ferry to Lundholm has room for twelve cars.",
    "The bus to the harbour leaves from the town hall.",
    "The mill's wheel was rebuilt in 1921, from oak.",
    "The mill grinds rye on Tuesdays, and barley on Fridays.",
    "The library lends a book for three weeks.",
]


def answer(url: str, question: str) -> tuple[str, str]:
    """Returns the best note, and the answer that is drawn from it."""

    def post(path: str, **body: object) -> Any:
        request = urllib.request.Request(url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    query, *vectors = (
        one["embedding"] for one in post("/v1/embeddings", model=EMBEDDER, input=[question, *NOTES])["data"]
    )
    similarities = [sum(a * b for a, b in zip(query, vector, strict=True)) for vector in vectors]
    candidates = [note for _, note in sorted(zip(similarities, NOTES, strict=True), reverse=True)[:NUM_CANDIDATES]]
    note = candidates[post("/v1/rerank", model=RERANKER, query=question, documents=candidates)["results"][0]["index"]]
    messages = [{"role": "user", "content": f"{note}\n\nAnswer from that note: {question}"}]
    reply = post("/v1/chat/completions", model=WRITER, messages=messages, temperature=0, max_tokens=60)
    return note, reply["choices"][0]["message"]["content"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()
    print("Note: {}\nAnswer: {}".format(*answer(arguments.url, arguments.question)))
