"""Runs a five-shot task against a server, and prints its time and scores. scoring.py starts it in lm-eval's Python."""

import json
import sys
import time

import lm_eval
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager


def main() -> None:
    model, folder, num_concurrent, *urls = sys.argv[1:]
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {split: f"{folder}/{split}.jsonl" for split in ("train", "test")}},
        "fewshot_split": "train",
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    tasks, runs = TaskManager(include_defaults=False), []
    for url in urls:
        client = LocalCompletionsAPI(model=model, base_url=f"{url}/v1/completions", num_concurrent=int(num_concurrent))
        lm_eval.simple_evaluate(client, tasks=[dict(task)], limit=1, task_manager=tasks)  # imports, and reads the data
        started = time.perf_counter()
        results = lm_eval.simple_evaluate(client, tasks=[dict(task)], num_fewshot=5, task_manager=tasks)
        scores = [sample["filtered_resps"] for sample in results["samples"]["local"]]
        runs.append({"seconds": time.perf_counter() - started, "scores": scores})
    print(json.dumps(runs))


if __name__ == "__main__":
    main()
