"""Beam search against transformers'."""

import pytest
import torch
import transformers
from support.checkpoints import SMOL, edit_json
from support.scoring import complete, random_tokens

from headrace import LLM, BeamSearchParams, RequestError


def assert_equal_beams(llm, model, prompts, params, end_ids):
    for prompt, result in zip(prompts, llm.beam_search(prompts, params), strict=True):
        theirs = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt)),
            num_beams=params.beam_width,
            num_return_sequences=params.beam_width,
            max_new_tokens=params.max_tokens,
            length_penalty=params.length_penalty,
            do_sample=False,
            eos_token_id=end_ids,
            pad_token_id=end_ids[0],
            return_dict_in_generate=True,
            output_scores=True,
        )
        lengths = (theirs.beam_indices >= 0).sum(dim=1) + len(prompt)
        rows = [row[:length].tolist() for row, length in zip(theirs.sequences, lengths, strict=True)]
        assert [beam.tokens for beam in result.sequences] == rows
        scores = [beam.cum_logprob / len(beam.logprobs) ** params.length_penalty for beam in result.sequences]
        assert scores == pytest.approx(theirs.sequences_scores.tolist(), abs=1e-3)
        yield from (beam.finish_reason for beam in result.sequences)


@pytest.mark.parametrize(("width", "length_penalty"), [(2, 1.0), (4, 0.0), (3, 2.0)])
def test_a_tiny_model_with_many_end_tokens(qwen_copy, width, length_penalty):
    edit_json(qwen_copy / "generation_config.json", eos_token_id=list(range(100, 130)))
    llm = LLM(qwen_copy, dtype="float32")
    model = transformers.AutoModelForCausalLM.from_pretrained(qwen_copy, dtype=torch.float32)
    prompts, params = (
        [random_tokens(20, seed) for seed in range(4)],
        BeamSearchParams(width, 9, False, 0, length_penalty),
    )
    assert "stop" in list(assert_equal_beams(llm, model, prompts, params, sorted(llm._inputs.tokenization.end_ids)))


def test_a_real_model(real):
    llm = LLM(real(SMOL), dtype="float32", kv_cache_tokens=2048)
    model = transformers.AutoModelForCausalLM.from_pretrained(real(SMOL), dtype=torch.float32)
    tokenizer, question = llm.get_tokenizer(), [{"role": "user", "content": "What is the capital of France?"}]
    chat = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    prompts = [tokenizer.encode("A water wheel is"), tokenizer.encode(chat)]
    assert set(assert_equal_beams(llm, model, prompts, BeamSearchParams(4, 16), [2])) == {"stop", "length"}


def test_beams_share_their_blocks_and_one_beam_is_greedy(tiny):
    llm, prompt = LLM(tiny("qwen2"), kv_cache_tokens=512), random_tokens(320)
    (result,) = llm.beam_search([{"prompt_token_ids": prompt}], BeamSearchParams(8, 6, ignore_eos=True))
    stats = llm.stats()
    assert (len(result.sequences), stats["num_steps"], stats["kv_cache_tokens_in_use"]) == (8, 6, 0)
    (beam,) = llm.beam_search(["ab"], BeamSearchParams(1, 20, ignore_eos=True))[0].sequences
    greedy = complete(llm, "ab", max_tokens=20, ignore_eos=True, logprobs=0)
    assert (beam.tokens[2:], beam.cum_logprob, beam.text) == (
        greedy.token_ids,
        greedy.cumulative_logprob,
        "ab" + greedy.text,
    )


@pytest.mark.parametrize("family", ["qwen2", "qwen3.5"])
def test_a_beam_computes_one_row_a_step_whatever_the_options(tiny, family):
    prompts, params, results = [random_tokens(70)], BeamSearchParams(3, 20, ignore_eos=True), []
    for options in ({}, {"enable_prefix_caching": False, "logprobs_mode": "raw_logits"}):
        llm = LLM(tiny(family), **options)
        results.append(llm.beam_search(prompts, params))
        stats = llm.stats()
        assert stats["num_prompt_tokens"] - stats["num_cached_tokens"] == 70 + 3 * 19
    assert results[0] == results[1]


def test_the_context_ends_beams_and_bad_parameters_are_named(tiny):
    llm = LLM(tiny("qwen2"), max_model_len=16)
    results = llm.beam_search([random_tokens(14), random_tokens(16)], BeamSearchParams(2, 9, ignore_eos=True))
    assert [[len(beam.tokens) for beam in result.sequences] for result in results] == [[16, 16], [16]]
    with pytest.raises(RequestError, match="beam_width"):
        BeamSearchParams(0, 1)
    with pytest.raises(RequestError, match=r"Prompt 1.*empty"):
        llm.beam_search(["a", ""], BeamSearchParams(2, 1))
