"""The models and requests whose results are pinned, and the program that records their digests.

To record, run `python -m support.pinned REVISION` in tests/, where REVISION is `_NUMERICS_REVISION`. That adds the
cases that the revision's file lacks, and never changes one that it has: other bits need another revision.
Only the public interface is used here, so that any release can record.
"""

import hashlib
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from headrace import LLM, LoRARequest, PoolingParams, SamplingParams
from support import seeded, seeded_encoders, seeded_qwen4, seeded_qwen_audio, seeded_qwen_vl, seeded_whisper

LONG = seeded.token_ids("long", 150)  # more than one span of attention, which is 128 keys
SHORT = seeded.token_ids("short", 37)


def generating(llm, adapter=None):
    """A digest for each of: greedy with logprobs, sampled with filters, sampled with penalties, and plain greedy."""
    params = partial(SamplingParams, max_tokens=6, ignore_eos=True, detokenize=False)
    generate = partial(llm.generate, use_tqdm=False, lora_request=adapter)
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7}
    results = generate(
        [LONG, SHORT, SHORT[:3]],
        [
            params(temperature=0, logprobs=3, prompt_logprobs=1),
            params(seed=1, n=2, temperature=0.8, top_k=60, top_p=0.9, min_p=0.05, logprobs=2),
            params(seed=2, temperature=1.2, logit_bias={7: 6.0}, logprobs=0, max_tokens=12, **penalties),
        ],
    )
    results += generate([SHORT[::-1]], params(temperature=0))  # alone, so that the head is screened
    return [_digest(_numbers_of(result)) for result in results]


def _numbers_of(result):
    numbers, tables = [], list(result.prompt_logprobs or [])
    for output in result.outputs:
        numbers += [*output.token_ids, output.cumulative_logprob or 0]
        tables += output.logprobs or []
    for table in filter(None, tables):
        for token, entry in sorted(table.items()):
            numbers += [token, entry.rank, entry.logprob]
    return numbers


def _digest(numbers):
    values = np.asarray(numbers, "<f8")
    assert np.isfinite(values).all()
    return hashlib.sha256(values.tobytes()).hexdigest()[:12]


def embedding(llm):
    whole = llm.embed([LONG, SHORT], use_tqdm=False)
    raw = llm.embed([SHORT], pooling_params=PoolingParams(normalize=False, dimensions=50), use_tqdm=False)
    return [_digest(result.outputs.embedding) for result in (*whole, *raw)]


def classifying(llm):
    probs = llm.classify([LONG], use_tqdm=False)
    scores = llm.classify([SHORT], pooling_params=PoolingParams(use_activation=False), use_tqdm=False)
    return [_digest(result.outputs.probs) for result in (*probs, *scores)]


def rewarding(llm):
    return [_digest(result.outputs.data) for result in llm.reward([LONG], use_tqdm=False)]


def load(path, **options):
    return LLM(path, kv_cache_tokens=1024, num_threads=1, weight_cache_gb=0, **options)


def floats(folder, config, *, stored=np.float32, run=generating, extra_shapes=None, **options):
    tensors = seeded.tensors_of(config, stored)
    tensors |= {name: seeded.tensor(name, shape) for name, shape in (extra_shapes or {}).items()}
    with load(seeded.write_checkpoint(folder, config, tensors), **options) as llm:
        return run(llm)


def qwen4(folder, config, **options):
    with load(seeded.write_checkpoint(folder, config, seeded_qwen4.tensors_of(config)), **options) as llm:
        return generating(llm)


def multimodal(folder, model_type, text_config, prefix="model.language_model."):
    tensors = {name.replace("model.", prefix): values for name, values in seeded.tensors_of(text_config).items()}
    with load(seeded.write_checkpoint(folder, {"model_type": model_type, "text_config": text_config}, tensors)) as llm:
        return generating(llm)


def qwen_media(folder, model_type, text_config, **options):
    prompt = seeded_qwen_vl.write_model(folder, model_type, text_config)
    with load(folder, **options) as llm:
        params = SamplingParams(temperature=0, max_tokens=6, logprobs=3, ignore_eos=True, detokenize=False)
        return [_digest(_numbers_of(result)) for result in llm.generate(prompt, params, use_tqdm=False)]


def whisper(folder, **options):
    with load(seeded_whisper.write_whisper(folder), **options) as llm:
        params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3)
        (result,) = llm.generate(seeded_whisper.heard(seeded_whisper.babble("short", 1.5)), params, use_tqdm=False)
        (transcript,) = llm.transcribe(seeded_whisper.babble("long", 5), use_tqdm=False)
    segments = [[one.start, one.end, one.avg_logprob, one.no_speech_prob, *one.tokens] for one in transcript.segments]
    return [_digest(_numbers_of(result)), _digest(np.concatenate(segments))]


def hearing(folder, name, text_config):
    sound = seeded_whisper.babble("question", 8.7)
    prompt = {"prompt": seeded_qwen_audio.PLACEHOLDERS[name], "multi_modal_data": {"audio": sound}}
    with load(seeded_qwen_audio.write_model(folder, name, text_config)) as llm:
        params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3)
        return [_digest(_numbers_of(result)) for result in llm.generate(prompt, params, use_tqdm=False)]


def quantized(folder, scheme, module, *, config=None, cache_scale=None, **options):
    config = (config or QWEN2) | seeded.WIDE
    tensors = seeded.replace_projections(seeded.tensors_of(config, np.float16), module)
    if cache_scale:
        tensors |= {f"model.layers.0.self_attn.{part}_scale": np.float32([cache_scale]) for part in "kv"}
    with load(seeded.write_checkpoint(folder, config | {"quantization_config": scheme}, tensors), **options) as llm:
        return generating(llm)


def gptq(folder, config=None, **settings):
    module = partial(seeded.gptq_module, **settings)
    return quantized(folder, {"quant_method": "gptq", **settings}, module, config=config)


def compressed_tensors(folder, layout, weights, module):
    scheme = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": {"weights": weights}}}
    return quantized(folder, scheme, module)


def packed(folder, *, bits, group_size, symmetric):
    weights = {"num_bits": bits, "strategy": "group", "group_size": group_size, "symmetric": symmetric}
    module = partial(seeded.packed_module, bits=bits, group_size=group_size, symmetric=symmetric)
    return compressed_tensors(folder, "pack-quantized", weights, module)


def mxfp4(folder, config):
    tensors = seeded.tensors_of(config)
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = seeded.random_array(name, (count, outputs, inputs // 32, 17), np.uint8)
        tensors |= {f"{name}_blocks": blocks[..., 1:], f"{name}_scales": 120 + blocks[..., 0] % 4}
    config = config | {"quantization_config": {"quant_method": "mxfp4"}}
    with load(seeded.write_checkpoint(folder, config, tensors)) as llm:
        return generating(llm)


def gguf_file(folder, config, type_name, **options):
    with load(seeded.write_gguf(folder, config | seeded.WIDE, type_name), **options) as llm:
        return generating(llm)


def lora(folder, **options):
    adapter = LoRARequest("lora", 1, seeded.write_lora(folder / "adapter", seeded.tensors_of(QWEN2)))
    return floats(folder, QWEN2, run=partial(generating, adapter=adapter), enable_lora=True, **options)


def prompt_tuning(folder):
    adapter = LoRARequest("tuned", 1, seeded.write_prompt_tuning(folder / "adapter", QWEN2["hidden_size"]))
    return floats(folder, QWEN2, run=partial(generating, adapter=adapter), enable_lora=True)


def family(model_type, *parts, **fields):
    config = {"model_type": model_type} | seeded.SIZES
    for part in (*parts, fields):
        config |= part
    return config


def rope(kind, **settings):
    return {"rope_scaling": {"rope_type": kind, **settings}}


def encoder(folder, model_type, head=None, **options):
    with load(seeded_encoders.write_encoder(folder, model_type, head), **options) as llm:
        if not head:
            return embedding(llm)
        results = llm.score("Which wheel?", ["A water wheel. " * 10, "None"], use_tqdm=False)
        return [_digest([result.outputs.score]) for result in results]


def case(function, *arguments, **keywords):
    return lambda folder: function(folder, *arguments, **keywords)


UNGROUPED = {"num_key_value_heads": 4}
WINDOW = {"use_sliding_window": True, "sliding_window": 45, "max_window_layers": 1}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 72}
SHARED = {"shared_expert_intermediate_size": 88}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
}
THREE_AXES = rope("default", mrope_section=[8, 6, 6])
TRAINED = {"original_max_position_embeddings": 64}
DUAL_CHUNKS = {"dual_chunk_attention_config": {"chunk_size": 48, "local_size": 8, **TRAINED}}
LLAMA = family("llama")
QWEN2 = family("qwen2", tie_word_embeddings=True, rope_theta=1e6)
QWEN3 = family("qwen3")
NEOX = family("gpt_neox", UNGROUPED)
QWEN3_MOE = family("qwen3_moe", EXPERTS, norm_topk_prob=True)
WIDE_MOE = QWEN3_MOE | {"num_experts": 3, "moe_intermediate_size": 256}
QWEN3_NEXT = family("qwen3_next", HYBRID, EXPERTS, SHARED)
# With two heads a quarter of the pools score zero, so the choice of 16 among up to 39 meets ties.
INDEXED = {"hc_count": 3, "hc_lowrank": 24, "indexer_n_heads": 2, "indexer_head_dim": 48, "indexer_budget": 64}
QWEN4_MOE = family(
    "qwen4_moe_text", HYBRID, INDEXED, EXPERTS, SHARED, ple_layer_ids=[1], heads_per_ngram=2, eos_token_id=LONG[20]
)
SLIDING = {"sliding_window": 45}
IN_TURN = SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}
LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 96}
MULTIPLIERS = {
    "embedding_multiplier": 5,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 24}
GRANITE4 = family("granitemoehybrid", MULTIPLIERS, LOCAL_EXPERTS, MAMBA, shared_intermediate_size=88)
GEMMA4 = family(
    "gemma4_text",
    SLIDING,
    num_hidden_layers=4,
    layer_types=IN_TURN["layer_types"] * 2,
    num_kv_shared_layers=2,
    global_head_dim=64,
    hidden_size_per_layer_input=32,
    vocab_size_per_layer_input=seeded.VOCAB_SIZE,
    enable_moe_block=True,
    num_experts=3,
    top_k_experts=2,
    moe_intermediate_size=40,
    final_logit_softcapping=4,
)
GPT_OSS = family("gpt_oss", SLIDING, LOCAL_EXPERTS, swiglu_limit=1.5)
LONG_ROPE = rope("longrope", short_factor=[1.25] * 10, long_factor=list(range(1, 11))) | TRAINED
FP8 = {"quant_method": "fp8"}
HIDDEN = seeded.SIZES["hidden_size"]

# Each takes an empty folder, and gives digests.
CASES = {
    # The families.
    "llama": case(floats, LLAMA),
    "llama-biased-relu": case(floats, family("llama", attention_bias=True, mlp_bias=True, hidden_act="relu")),
    "gpt_neox": case(floats, NEOX),
    "gpt_neox-serial": case(floats, NEOX | {"use_parallel_residual": False, "hidden_act": "gelu_fast"}),
    "qwen": case(floats, family("qwen", UNGROUPED, seq_length=64)),
    "qwen2": case(floats, QWEN2),
    "qwen2-window": case(floats, QWEN2 | WINDOW),
    "qwen2_moe": case(floats, family("qwen2_moe", EXPERTS, SHARED, WINDOW)),
    "qwen2_vl": case(floats, family("qwen2_vl", THREE_AXES)),
    "qwen2_5_vl": case(multimodal, "qwen2_5_vl", family("qwen2_5_vl_text", THREE_AXES, WINDOW)),
    "llava_onevision": case(multimodal, "llava_onevision", family("qwen2"), "language_model.model."),
    "qwen2_audio": case(multimodal, "qwen2_audio", family("qwen2", rms_norm_eps=1e-5), "language_model.model."),
    "qwen3": case(floats, QWEN3),
    "qwen3_moe": case(floats, QWEN3_MOE),
    "qwen3_moe-every-layer-windowed": case(floats, QWEN3_MOE | WINDOW | {"sliding_window": 131}),
    "qwen3_vl": case(multimodal, "qwen3_vl", family("qwen3_vl_text", THREE_AXES)),
    "qwen3_vl_moe": case(multimodal, "qwen3_vl_moe", family("qwen3_vl_moe_text", THREE_AXES, EXPERTS)),
    "qwen3_next": case(floats, QWEN3_NEXT),
    "qwen3_5": case(multimodal, "qwen3_5", family("qwen3_5_text", HYBRID)),
    "qwen3_5_moe": case(multimodal, "qwen3_5_moe", family("qwen3_5_moe_text", HYBRID, EXPERTS, SHARED)),
    "qwen4": case(qwen4, family("qwen4_text", HYBRID, INDEXED)),
    "qwen4_moe": case(qwen4, QWEN4_MOE),
    "mistral": case(floats, family("mistral", SLIDING)),
    "ministral": case(floats, family("ministral", IN_TURN)),
    "ministral3": case(floats, family("ministral3", rope("yarn", factor=4.0, llama_4_scaling_beta=0.3, **TRAINED))),
    "mixtral": case(floats, family("mixtral", LOCAL_EXPERTS)),
    "phi3": case(floats, family("phi3", LONG_ROPE, partial_rotary_factor=0.5)),
    "smollm3": case(floats, family("smollm3", no_rope_layers=[1, 0], tie_word_embeddings=True)),
    "granite": case(floats, family("granite", MULTIPLIERS)),
    "granitemoe": case(floats, family("granitemoe", MULTIPLIERS, LOCAL_EXPERTS)),
    "granitemoehybrid": case(floats, GRANITE4),
    "gemma2": case(floats, family("gemma2", SLIDING, query_pre_attn_scalar=9, attn_logit_softcapping=3)),
    "gemma3": case(floats, family("gemma3_text", IN_TURN, rope("linear", factor=8.0))),
    "gemma4": case(floats, GEMMA4),
    "gpt_oss": case(floats, GPT_OSS),
    "gpt_oss-mxfp4": case(mxfp4, GPT_OSS),
    "whisper": case(whisper),
    "whisper-int8": case(whisper, quantization="int8"),
    "qwen2_audio-sound": case(hearing, "qwen2_audio", family("qwen2")),
    "qwen3_asr-sound": case(hearing, "qwen3_asr", QWEN3 | {"tie_word_embeddings": True}),
    # Positions.
    "rope-linear": case(floats, QWEN2 | rope("linear", factor=3.0)),
    "rope-dynamic": case(floats, QWEN3 | rope("dynamic", factor=4.0) | {"max_position_embeddings": 64}),
    "rope-yarn": case(floats, QWEN3 | rope("yarn", factor=4.0, **TRAINED)),
    "rope-llama3": case(floats, LLAMA | rope("llama3", factor=8.0, low_freq_factor=1, high_freq_factor=4, **TRAINED)),
    "dual-chunks": case(floats, QWEN2 | DUAL_CHUNKS),
    # Pooling.
    "embed-last": case(floats, QWEN3, run=embedding, runner="pooling"),
    "embed-weighted": case(floats, QWEN3 | {"pooling_mode": "weightedmean"}, run=embedding),
    "embed-bidirectional": case(floats, QWEN2 | {"is_causal": False, "pooling_mode": "mean"}, run=embedding),
    "classify": case(
        floats,
        QWEN2 | {"architectures": ["Qwen2ForSequenceClassification"], "num_labels": 3},
        run=classifying,
        extra_shapes={"score.weight": (3, HIDDEN)},
    ),
    "reward": case(
        floats,
        QWEN2 | {"architectures": ["Qwen2ForRewardModel"]},
        run=rewarding,
        extra_shapes={
            "score.0.weight": (HIDDEN, HIDDEN),
            "score.0.bias": (HIDDEN,),
            "score.2.weight": (1, HIDDEN),
            "score.2.bias": (1,),
        },
    ),
    # Encoders.
    "bert": case(encoder, "bert"),
    "bert-int8": case(encoder, "bert", quantization="int8"),
    "bert-pairs": case(encoder, "bert", ("pooler.dense", "classifier")),
    "roberta": case(encoder, "roberta"),
    "xlm-roberta-pairs-int4": case(
        encoder, "xlm-roberta", ("classifier.dense", "classifier.out_proj"), quantization="int4"
    ),
    "distilbert-pairs": case(encoder, "distilbert", ("pre_classifier", "classifier")),
    # Qwen's towers.
    "qwen2_5_vl-media": case(qwen_media, "qwen2_5_vl", family("qwen2_5_vl_text", THREE_AXES)),
    "qwen3_vl-media-int8": case(qwen_media, "qwen3_vl", family("qwen3_vl_text", THREE_AXES), quantization="int8"),
    # Adapters.
    "lora": case(lora),
    "lora-int8": case(lora, quantization="int8"),
    "prompt-tuning": case(prompt_tuning),
    # Floats, and what loading makes of them.
    "stored-float16": case(floats, QWEN2, stored=np.float16),
    "stored-bfloat16": case(floats, QWEN2, stored=ml_dtypes.bfloat16),
    **{f"dtype-{name}": case(floats, QWEN3, dtype=name) for name in ("float32", "float16", "bfloat16")},
    **{f"cache-{name}": case(floats, QWEN2, kv_cache_dtype=name) for name in ("float32", "int8", "fp8")},
    "cache-int8-window": case(floats, QWEN2 | WINDOW, kv_cache_dtype="int8"),
    "int8": case(floats, QWEN2, stored=ml_dtypes.bfloat16, quantization="int8"),
    "int8-float32-activations": case(floats, QWEN2, quantization="int8", dtype="float32"),
    "int8-qwen3_next": case(floats, QWEN3_NEXT, quantization="int8"),
    "int4": case(floats, QWEN2, stored=ml_dtypes.bfloat16, quantization="int4"),
    "int4-gpt_neox": case(floats, NEOX, quantization="int4"),
    "int4-qwen3_next": case(floats, QWEN3_NEXT, quantization="int4"),
    "int4-granitemoehybrid": case(floats, GRANITE4, quantization="int4"),
    "int4-qwen4_moe": case(qwen4, QWEN4_MOE, quantization="int4"),
    "int4-gemma4": case(floats, GEMMA4, quantization="int4"),
    # Quantised checkpoints.
    **{f"gguf-{name}": case(gguf_file, LLAMA, name) for name in seeded.GGUF_EXPONENTS},
    "gguf-float32-activations": case(gguf_file, QWEN2, "Q4_K", dtype="float32"),
    "gguf-experts": case(gguf_file, WIDE_MOE, "Q4_K"),
    "gptq-4": case(gptq, bits=4, group_size=128, sym=True),
    "gptq-4-reordered": case(gptq, bits=4, group_size=64, sym=False, desc_act=True),
    "gptq-8": case(gptq, bits=8, group_size=32, sym=False),
    "gptq-experts": case(gptq, WIDE_MOE, bits=4, group_size=128, sym=True),
    "awq": case(quantized, {"quant_method": "awq", "group_size": 128}, partial(seeded.awq_module, group_size=128)),
    "fp8-blocks": case(quantized, FP8 | {"weight_block_size": [128, 128]}, partial(seeded.fp8_module, block=128)),
    "fp8-scaled-cache": case(quantized, FP8, seeded.fp8_module, cache_scale=0.02, kv_cache_dtype="fp8"),
    "compressed-int4": case(packed, bits=4, group_size=128, symmetric=True),
    "compressed-int4-zero-points": case(packed, bits=4, group_size=32, symmetric=False),
    "compressed-int8": case(compressed_tensors, "int-quantized", {"strategy": "channel"}, seeded.int8_module),
    "compressed-fp8": case(compressed_tensors, "float-quantized", {"type": "float"}, seeded.fp8_module),
}


def digests_of(name, folder):
    return " ".join(CASES[name](folder))


def path_of(revision):
    return Path(__file__).parents[1] / "engine" / "pinned_bits" / f"revision-{revision}.json"


def recorded(revision):
    return json.loads(path_of(revision).read_text()) if path_of(revision).exists() else {}


def record(revision):
    digests = recorded(revision)
    for name in CASES:
        if name not in digests:
            with tempfile.TemporaryDirectory() as folder:
                digests[name] = digests_of(name, Path(folder))
    path_of(revision).write_text(json.dumps(digests, indent=2) + "\n")


if __name__ == "__main__":
    record(int(sys.argv[1]))
