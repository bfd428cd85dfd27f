"""The language models inside multimodal checkpoints, and prompts made of embeddings."""

import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import COMMON, HYBRID, edit_tensors, randomize
from support.scoring import bits, complete, our_logprobs, random_tokens, their_logprobs

from headrace import LLM, RequestError, SamplingParams

IMAGE, VISION_START = 320, 321
TOKENS = [token % 300 for token in random_tokens(150)]
TEXT = COMMON | {"num_key_value_heads": 2}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 36}
SMALL = {"depth": 1, "num_heads": 2, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 72}
DEEPSTACK = SMALL | {"deepstack_visual_indexes": [0]}
SIGLIP = {
    "model_type": "siglip_vision_model",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
MODELS = {
    "qwen2_vl": {
        "text_config": TEXT | MROPE,
        "vision_config": {"depth": 1, "num_heads": 2, "embed_dim": 16, "hidden_size": 72},
    },
    "qwen2_5_vl": {"text_config": TEXT | MROPE, "vision_config": SMALL, "tie_word_embeddings": True},
    "qwen3_vl": {"text_config": TEXT | MROPE | {"head_dim": 12}, "vision_config": DEEPSTACK},
    "qwen3_vl_moe": {"text_config": TEXT | MROPE | EXPERTS, "vision_config": DEEPSTACK},
    "qwen3_5": {"text_config": TEXT | HYBRID, "vision_config": SMALL},
    "llava_onevision": {"text_config": TEXT | {"model_type": "qwen2"}, "vision_config": SIGLIP},
    "qwen2_audio": {
        "text_config": TEXT | {"model_type": "qwen2"},
        "audio_config": {
            "model_type": "qwen2_audio_encoder",
            "d_model": 20,
            "encoder_layers": 1,
            "encoder_ffn_dim": 16,
        },
    },
}


def write_model(name, folder, **saving):
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in MODELS[name].items()}
    config = transformers.AutoConfig.for_model(
        name, image_token_id=IMAGE, vision_start_token_id=VISION_START, **settings
    )
    model = getattr(transformers, type(config).__name__.replace("Config", "ForConditionalGeneration"))(config).eval()
    randomize(model)
    model.save_pretrained(folder, **saving)
    return model


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_text_prompts(tmp_path, name, original_names):
    model = write_model(name, tmp_path, save_original_format=original_names)
    np.testing.assert_allclose(
        our_logprobs(LLM(tmp_path, dtype="float32"), TOKENS), their_logprobs(model, TOKENS), atol=1e-3
    )


def test_fused_experts_may_be_transposed(tmp_path):
    write_model("qwen3_vl_moe", tmp_path, save_original_format=False)
    plain = our_logprobs(LLM(tmp_path), TOKENS)
    edit_tensors(tmp_path, lambda t: t.update({name: t[name].mT.contiguous() for name in t if ".experts." in name}))
    assert our_logprobs(LLM(tmp_path), TOKENS).tolist() == plain.tolist()


def embedded_prompt(model, inputs):
    """Image tokens get the rows of transformers' encoder, and positions on three axes."""
    token_ids, grids = inputs["input_ids"], inputs["image_grid_thw"]
    is_image = token_ids == IMAGE
    with torch.no_grad():
        embeddings = model.get_input_embeddings()(token_ids)
        embeddings[is_image] = torch.cat(model.model.get_image_features(inputs["pixel_values"], grids).pooler_output)
    positions, _ = model.model.get_rope_index(token_ids, mm_token_type_ids=is_image.int(), image_grid_thw=grids)
    return {"prompt_token_ids": token_ids[0], "prompt_embeds": embeddings[0], "position_ids": positions}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
def test_an_image_as_embeddings(tmp_path, name, backend):
    model = write_model(name, tmp_path)
    llm = LLM(tmp_path, dtype="float32", max_num_batched_tokens=13, backend=backend)
    token_ids = [*TOKENS[:9], VISION_START, *[IMAGE] * 24, *TOKENS[9:20]]
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=0, ignore_eos=True, logit_bias={IMAGE: -100})
    for seed, grid, num_cached in ((0, [1, 8, 12], 0), (1, [1, 8, 12], 0), (1, [1, 12, 8], 0), (1, [1, 12, 8], 32)):
        pixels = torch.randn(96, 3 * 2 * 14 * 14, generator=torch.Generator().manual_seed(seed))
        image = {"pixel_values": pixels, "image_grid_thw": torch.tensor([grid])}
        (result,) = llm.generate(embedded_prompt(model, image | {"input_ids": torch.tensor([token_ids])}), params)
        tokens, steps = bits(result.outputs[0])
        whole = torch.tensor([token_ids + tokens])
        with torch.no_grad():
            expected = (
                model(input_ids=whole, mm_token_type_ids=(whole == IMAGE).int(), **image).logits[0].log_softmax(-1)
            )
        ours = [step[token] for token, step in zip(tokens, steps, strict=True)]
        np.testing.assert_allclose(ours, expected[range(len(token_ids) - 1, whole.shape[1] - 1), tokens], atol=1e-3)
        assert result.num_cached_tokens == num_cached


def test_a_token_s_own_embedding_gives_its_bits(tiny, qwen):
    table = transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen2")).get_input_embeddings().weight
    assert bits(complete(qwen, {"prompt_embeds": table[TOKENS]}, logprobs=1)) == bits(
        complete(qwen, TOKENS, logprobs=1)
    )


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt_embeds": np.zeros((3, 71))}, r"\[tokens, 72\].*\[3, 71\]"),
        ({"prompt_embeds": np.full((3, 72), np.nan)}, "finite"),
        ({"prompt_embeds": np.zeros((0, 72))}, "empty"),
        ({"prompt_embeds": "abc"}, "array of numbers"),
        ({"prompt_embeds": np.zeros((3, 72)), "prompt_token_ids": [1]}, "number of prompt_embeds"),
        ({"prompt_token_ids": [1], "position_ids": [[0], [0], [0]]}, "one position"),
    ],
)
def test_bad_embeddings(qwen, prompt, message):
    with pytest.raises(RequestError, match=message):
        qwen.generate(prompt)


def test_a_family_that_needs_more_than_embeddings_refuses_them(tmp_path):
    write_model("qwen3_vl_moe", tmp_path, save_original_format=False)
    with pytest.raises(RequestError, match="inside its layers, so prompt_embeds are not enough"):
        LLM(tmp_path).generate({"prompt_embeds": np.zeros((3, 72))})
