"""GGUF files load as they are, with their own tokenizer."""

import functools
import random
import shutil

import gguf
import numpy as np
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from support import templates
from support.checkpoints import END_OF_TEXT, IM_END, write_tiny
from support.gguf_files import WIDE, Type, random_blocks, write_gguf
from support.programs import Sketch, normal
from support.scoring import PROSE, check_against_decoded, complete, our_logprobs, random_tokens

from headrace import LLM, ModelError
from headrace.text.gguf_tokenizer import load_gguf_tokenizer
from headrace.weights.gguf.blocks import BLOCK_TYPES
from headrace.weights.gguf.container import read_contents

NATIVE = [Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, Type.Q4_K, Type.Q5_K, Type.Q6_K]
_SMALL = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 32, "use_sliding_window": False}
_EXPERTS = {
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 32,
    "mlp_only_layers": [],
    "decoder_sparse_step": 1,
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return functools.cache(lambda name: write_tiny(tmp_path_factory.mktemp(name), name, **WIDE))


@pytest.fixture
def file(tiny, tmp_path):
    return write_gguf(tiny("qwen2"), tmp_path / "models é")[0]


def test_every_type_that_the_gguf_package_decodes_is_known():
    def decodes(kind):
        try:
            return gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind).size > 1
        except NotImplementedError:
            return False

    known = {number: (kind.name, kind.num_values, kind.num_bytes) for number, kind in BLOCK_TYPES.items()}
    assert known == {kind: (kind.name, *gguf.GGML_QUANT_SIZES[kind]) for kind in Type if decodes(kind)}


@pytest.mark.parametrize("kind", list(map(Type, BLOCK_TYPES)), ids=lambda kind: kind.name)
def test_the_kernels_hold_each_types_exact_values(kind, tmp_path):
    blocks = random_blocks(kind, (37, 512))
    blocks[5] = 0
    writer = gguf.GGUFWriter(tmp_path / "one.gguf", "llama")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    tensor = read_contents([tmp_path / "one.gguf"]).tensors["w"]
    s = Sketch(normal(37, 1))
    np.testing.assert_array_equal(s.check(s.g.embed(s.stored(tensor)), tolerance=0), gguf.dequantize(blocks, kind))
    for rows in (1, 2, 7, 40):
        s = Sketch(normal(rows, 512))
        s.check(s.g.linear(s.x, s.stored(tensor)), rounds_input=True)


@pytest.mark.parametrize(
    "kind", [Type.F16, Type.BF16, *NATIVE, Type.Q3_K, Type.IQ3_S, Type.TQ2_0], ids=lambda kind: kind.name
)
def test_each_type_in_a_model(wide, tmp_path, kind, caplog):
    path, decoded = write_gguf(wide("qwen2"), tmp_path / "a", lambda name: kind)
    check_against_decoded(path, decoded)
    widened = kind == Type.TQ2_0
    assert (f"{kind.name} has no kernel" in caplog.text) == widened
    assert widened or LLM(path).stats()["weight_bytes"] <= 1.06 * path.stat().st_size


@pytest.mark.parametrize("kind", [Type.NVFP4, Type.Q8_0], ids=lambda kind: kind.name)
def test_the_factors_beside_matrices_and_experts_are_applied(tmp_path, kind):
    rng, sizes = np.random.default_rng(0), _SMALL | _EXPERTS | {"hidden_size": 64}
    source = write_tiny(tmp_path / "a", "qwen3-moe", **sizes)
    check_against_decoded(
        *write_gguf(source, tmp_path / "b", lambda name: kind, scale=lambda count: rng.uniform(0.3, 2, count))
    )


@pytest.mark.parametrize(("factors", "message"), [([np.inf], "is not finite"), ([1, 2], r"\[2\], where its matrix")])
def test_wrong_factors_are_refused(tiny, tmp_path, factors, message):
    path, _ = write_gguf(tiny("qwen2"), tmp_path / "a", scale=lambda count: factors)
    with pytest.raises(ModelError, match=message):
        LLM(path)


def test_types_that_differ_by_tensor(wide, tmp_path):
    rng = random.Random(0)
    check_against_decoded(*write_gguf(wide("llama"), tmp_path / "a", lambda name: rng.choice([*NATIVE, Type.F16])))


@pytest.mark.parametrize("kind", [Type.F32, Type.Q5_1], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        *((name, _SMALL) for name in ("llama", "llama-biased", "qwen2-linear", "qwen3", "qwen3-yarn", "qwen3.5")),
        *((name, _SMALL | _EXPERTS) for name in ("qwen2-moe", "qwen3-moe", "qwen3-next", "qwen3.5-moe")),
        ("neox", {"intermediate_size": 128}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_architecture(tmp_path, name, sizes, kind):
    check_against_decoded(*write_gguf(write_tiny(tmp_path / "a", name, **sizes), tmp_path / "b", lambda name: kind))


def test_the_tokenizer_template_and_defaults_come_from_the_file(tiny, tmp_path):
    metadata = {"tokenizer.chat_template": templates.JSON_CALLS, "general.sampling.top_k": 1}
    path, _ = write_gguf(tiny("qwen2"), tmp_path / "a", metadata=metadata)
    llm = LLM(path)
    tokenizer = llm.get_tokenizer()
    assert tokenizer.encode("cab<|im_end|><think>é") == [99, 263, IM_END, 259, 0xC3, 0xA9]
    assert tokenizer.decode([99, IM_END, 259, 300], skip_special_tokens=True) == "c<think>"
    assert (tokenizer.chat_template, tokenizer.eos_token_id) == (templates.JSON_CALLS, END_OF_TEXT)
    assert complete(llm, "a", temperature=1).token_ids == complete(llm, "a").token_ids
    assert complete(llm, "a", logit_bias={IM_END: 100}).finish_reason == "stop"
    assert LLM(tiny("qwen2"), tokenizer=path).get_tokenizer().encode("ab") == [263]


def test_sentencepiece_splits_as_its_own_library(tmp_path):
    settings = {"vocab_size": 420, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROSE]), model_prefix=str(tmp_path / "m"), **settings, **plain
    )
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "m.model"))
    values = {
        "model": "llama",
        "tokens": list(map(theirs.id_to_piece, range(420))),
        "scores": list(map(theirs.get_score, range(420))),
        "token_type": [2, 3, 3] + [6] * 256 + [1] * 161,
    }
    ours = load_gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in values.items()}, "m")
    for text in (PROSE, "  the  wheel\n\tturns ", "水车 é 🙂", "wheelwheel 1759"):
        assert ours.encode(text) == [1, *theirs.encode(text)]
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


def test_a_pooling_type_makes_an_embedder(tiny, tmp_path):
    path, _ = write_gguf(tiny("qwen3"), tmp_path / "a", metadata={"qwen3.pooling_type": 3})
    ours, original = (llm.embed([[1, 2, 3]])[0].outputs for llm in (LLM(path), LLM(tiny("qwen3"), runner="pooling")))
    assert ours.embedding == original.embedding


def test_split_files_folders_and_types(tiny, file):
    def score(model):
        return our_logprobs(LLM(model), random_tokens(9)).tolist()

    folder, expected = file.parent, score(file)
    assert score(folder) == expected
    file.rename(folder / "m-F32.gguf")
    first, _ = write_gguf(tiny("qwen2"), folder, lambda name: Type.BF16, parts=3, stem="m-bf16")
    shutil.copy(first, folder / "mmproj-m-F32.gguf")
    second = folder / "m-bf16-00002-of-00003.gguf"
    assert score(f"{folder}:f32") == expected != score(first) == score(second) == score(f"{folder}:BF16")
    for name, message in ((folder, "several GGUF models.*F32, bf16"), (f"{folder}:F16", "type 'F16'.*F32, bf16")):
        with pytest.raises(ModelError, match=message):
            LLM(name)
    with pytest.raises(ModelError, match="named as part 0 of 1"):
        LLM(shutil.copy(first, folder / "alone.gguf"))
    second.unlink()
    with pytest.raises(ModelError, match="has no m-bf16-00002-of-00003"):
        LLM(first)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "rwkv7"}, "general.architecture.*'rwkv7'"),
        ({"general.type": "adapter"}, "'adapter'"),
        ({"qwen2.attention.head_count": None}, "qwen2.attention.head_count"),
        ({"qwen2.block_count": 3}, "lacks the tensors"),
        ({"qwen2.block_count": 1}, "no place"),
        ({"qwen2.logit_scale": 2.0}, "logit_scale"),
        ({"qwen2.expert_count": 8}, "expert_count"),
        ({"qwen2.rope.scaling.type": "longrope", "qwen2.rope.scaling.factor": 2.0}, "'longrope'"),
        ({"tokenizer.ggml.pre": "kimi-k2"}, "tokenizer option.*'kimi-k2'"),
        ({"tokenizer.ggml.model": "rwkv"}, "'rwkv'"),
        ({"tokenizer.ggml.merges": ["<|endoftext|> <|endoftext|>"]}, "tokenizer.*damaged"),
        ({"tokenizer.ggml.merges": ["no such"]}, "tokenizer.*damaged"),
    ],
)
def test_unknown_settings_are_refused_by_name(tiny, tmp_path, metadata, message):
    with pytest.raises(ModelError, match=message):
        LLM(write_gguf(tiny("qwen2"), tmp_path / "a", metadata=metadata)[0])


@pytest.mark.parametrize(("number", "name"), [(15, "Q8_K"), (99, "number 99")])
def test_an_unknown_type_is_refused_by_name(file, number, name):
    data = bytearray(file.read_bytes())
    data[data.index(b"token_embd.weight") + 17 + 4 + 16] = number
    file.write_bytes(data)
    with pytest.raises(ModelError, match=f"token_embd.*{name}"):
        LLM(file)


def test_a_truncated_file_is_refused(file):
    data = file.read_bytes()
    for size in (0, 3, 20, 500, 5000, len(data) // 2, len(data) - 64):
        file.write_bytes(data[:size])
        with pytest.raises(ModelError, match=r"truncated or damaged|not a GGUF file"):
            LLM(file)


def test_a_damaged_tensor_table_is_refused_or_harmless(file):
    data, rng, tokens = file.read_bytes(), random.Random(0), random_tokens(5)
    expected, table = our_logprobs(LLM(file), tokens).tolist(), data.index(b"token_embd.weight")
    for _ in range(150):
        damaged = bytearray(data)
        damaged[table + rng.randrange(1200)] ^= 1 << rng.randrange(8)
        file.write_bytes(damaged)
        try:
            result = our_logprobs(LLM(file), tokens).tolist()
        except ModelError:
            continue
        assert result == expected


@given(
    st.lists(st.sampled_from(["a", "é水", "x" * 256, "y" * 300]) | st.text("a\0", max_size=9), max_size=3),
    st.integers(0, 120),
)
def test_long_lists_of_strings_are_read_whatever_they_hold(tmp_path_factory, unusual, position):
    strings, path = [f"token {index}" for index in range(120)], tmp_path_factory.getbasetemp() / "strings.gguf"
    strings[position:position] = unusual
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("first", strings)
    writer.add_array("second", strings[::-1])
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.close):
        write()
    metadata = read_contents([path]).metadata
    assert (metadata["first"], metadata["second"]) == (strings, strings[::-1])
