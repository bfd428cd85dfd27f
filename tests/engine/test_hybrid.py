"""Recurrent states and their snapshots."""

import pytest
from support.checkpoints import write_tiny
from support.scoring import bits, complete, random_tokens
from support.servers import Server

from headrace import LLM, SamplingParams

GREEDY = {"max_tokens": 8, "logprobs": 0, "ignore_eos": True}
# As Qwen3.5's does, it ends a prompt with a think block that earlier turns lack.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_second_chat_turn_reports_cached_tokens(tiny, backend):
    warm, cold = (
        LLM(tiny("qwen3.5"), chat_template=TEMPLATE, enable_prefix_caching=on, backend=backend) for on in (True, False)
    )
    params = SamplingParams(temperature=0, **GREEDY)
    for length in range(20, 36):  # wherever the block's end falls
        first = [{"role": "user", "content": chr(65 + length) * length}]
        second = [*first, {"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}]
        warm.chat(first, params, use_tqdm=False)
        (result,) = warm.chat(second, params, use_tqdm=False)
        assert result.num_cached_tokens >= 32
        assert result.outputs[0].token_ids == cold.chat(second, params, use_tqdm=False)[0].outputs[0].token_ids


def test_a_long_prompt_leaves_a_snapshot_every_1024_tokens(tmp_path):
    write_tiny(tmp_path, "qwen3.5", max_position_embeddings=4096)
    llm, prompt = LLM(tmp_path), random_tokens(2500)
    complete(llm, prompt)
    for length, num_cached in ((2400, 2048), (1500, 1024), (1000, 0)):
        (result,) = llm.generate([*prompt[:length], 1], SamplingParams(temperature=0, **GREEDY))
        assert result.num_cached_tokens == num_cached
        assert bits(result.outputs[0]) == bits(complete(LLM(tmp_path), [*prompt[:length], 1], **GREEDY))


def test_samples_and_prompts_with_one_prefix_share_it(tiny):
    llm, shared = LLM(tiny("qwen3.5")), random_tokens(200)
    llm.generate(random_tokens(50, seed=1), SamplingParams(n=8))
    assert llm.stats()["num_cached_tokens"] == 7 * 48
    results = llm.generate([shared + [index] * 40 for index in range(4)])
    assert [result.num_cached_tokens for result in results] == [0, 0, 192, 192]


def test_a_streamed_echo_waits_for_the_prompt_s_scores(tiny):
    with Server(tiny("qwen3.5")) as server:
        server.post("/v1/completions", prompt=random_tokens(40))
        chunks = server.chunks("/v1/completions", prompt=random_tokens(40), n=2, echo=True, logprobs=1, max_tokens=1)
    assert [len(chunk["choices"][0]["logprobs"]["token_logprobs"]) for chunk in chunks] == [41, 41]
