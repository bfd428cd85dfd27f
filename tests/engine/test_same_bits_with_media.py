"""A request with images gives the same bits however the engine comes to compute it."""

import functools

import pytest
from support import qwen_vl, vision

from headrace import LLM, SamplingParams

SETTINGS = {
    "crowd": {"num_threads": 2, "max_step_seconds": 1e-6},
    "tiny": {"kv_cache_tokens": 272, "max_num_batched_tokens": 7, "encoder_cache_gb": 0},
    "drafts": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}, "max_num_batched_tokens": 61},
    "pipeline": {"pipeline_parallel_size": 2, "max_num_batched_tokens": 30},
    "context": {"context_parallel_size": 2, "max_num_batched_tokens": 30},
}


def answers(llm, prompts):
    """A prompt with scores takes less from the prefix cache, so only some have them."""
    params = [
        SamplingParams(seed=1, max_tokens=24, logprobs=2, prompt_logprobs=None if index % 3 else 0, ignore_eos=True)
        for index in range(len(prompts))
    ]
    results = llm.generate(prompts, params, use_tqdm=False)
    return [(result.prompt_logprobs, result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        if name in vision.MODELS:
            vision.write_vision_model(folder, name)
            image, options = vision.placeholder(name), None
        else:
            qwen_vl.write_model(folder, name)
            image, options = qwen_vl.IMAGE, {"min_pixels": 1024}
        pictures = [vision.picture(160, 224, seed) for seed in range(3)]
        prompts = [
            {
                "prompt": f"{'Look. ' * (index % 2)}{image} and {image} {index}",
                "multi_modal_data": {"image": [pictures[index % 2], pictures[index % 3]]},
                "mm_processor_kwargs": options,
            }
            for index in range(8)
        ]
        with LLM(folder, num_threads=1, max_num_seqs=1, enable_prefix_caching=False) as llm:
            return folder, prompts, answers(llm, prompts)

    return make


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        *(("gemma3", setting) for setting in ("crowd", "tiny", "context")),
        *(("gemma4-spans", setting) for setting in ("tiny", "pipeline")),
        *(("qwen4_moe", setting) for setting in ("tiny", "drafts", "context")),
    ],
)
def test_the_same_bits(case, name, setting):
    folder, prompts, expected = case(name)
    with LLM(folder, **{"num_threads": 1} | SETTINGS[setting]) as llm:
        assert answers(llm, prompts) == expected
        assert answers(llm, prompts) == expected


def test_images_that_the_disk_has_are_not_encoded_again(case, tmp_path):
    folder, prompts, _ = case("gemma3")
    prompts = [prompt | {"prompt": prompt["prompt"] + " and so on" * 2} for prompt in prompts]
    params, found = SamplingParams(seed=1, max_tokens=4, logprobs=2), []
    for num_items in (3, 0):
        with LLM(folder, num_threads=1, prefix_cache_dir=tmp_path) as llm:
            found.append([result.outputs[0].logprobs for result in llm.generate(prompts, params, use_tqdm=False)])
            assert llm.stats()["num_encoded_items"] == num_items
    assert found[0] == found[1]
