"""Times OpenVINO GenAI for peers.py, which writes a line of JSON for each run."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai

_FORMATS = {"Q4_0": ["int4", "--group-size", "32", "--ratio", "1", "--sym"], "Q8_0": ["int8"], "F16": ["fp16"]}


def main(checkpoint: str, folder: str, weights: str, num_threads: str) -> None:
    if not Path(folder).exists():
        exporter = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "--model", checkpoint]
        options = ["--task", "text-generation-with-past", "--weight-format", *_FORMATS[weights]]
        subprocess.run([*exporter, *options, f"{folder}.partial"], check=True, stdout=sys.stderr)
        Path(f"{folder}.partial").rename(folder)
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens, scheduler.cache_size = False, 512, 1
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        folder, scheduler, "CPU", {"INFERENCE_NUM_THREADS": int(num_threads)}
    )
    for line in sys.stdin:
        prompts, num_steps = json.loads(line)
        config = openvino_genai.GenerationConfig(max_new_tokens=1 + num_steps, ignore_eos=True)
        started = time.perf_counter()
        handles = [
            pipeline.add_request(index, openvino.Tensor(np.array([prompt])), config)
            for index, prompt in enumerate(prompts)
        ]
        while not all(handle.can_read() for handle in handles):
            pipeline.step()
        prefilled = time.perf_counter()
        while pipeline.has_non_finished_requests():
            pipeline.step()
        print(json.dumps([prefilled - started, time.perf_counter() - prefilled]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
