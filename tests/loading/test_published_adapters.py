"""Adapters as trainers save them."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from support.adapters import peft_logprobs, write_adapter
from support.checkpoints import IM_END, copy_checkpoint, edit_json, write_tiny
from support.scoring import our_logprobs, random_tokens
from support.servers import Server

from headrace import LLM, LoRARequest, RequestError, SamplingParams

HI = [{"role": "user", "content": "Hi"}]
OWN = "{% for m in messages %}Q: {{ m.content }}{{ eos_token }}{% endfor %}A:"
TOKENS = random_tokens(9)


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    return write_adapter(tiny("qwen2"), tmp_path_factory.mktemp("adapter"), target_modules=["q_proj"])[0].lora_path


@pytest.fixture
def folder(original, tmp_path):
    return copy_checkpoint(original, tmp_path / "root" / "a")


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny("qwen2"), enable_lora=True, num_threads=1)


def score(llm, folder):
    return our_logprobs(llm, TOKENS, lora_request=LoRARequest("a", 1, folder)).tolist()


def chat(llm, folder, **options):
    params = SamplingParams(max_tokens=2, temperature=0, logit_bias={IM_END: 100})
    return llm.chat(HI, params, lora_request=folder and LoRARequest("a", 1, folder), use_tqdm=False, **options)[0]


def test_a_trainers_own_keys_get_one_notice(llm, original, folder, caplog):
    edit_json(folder / "adapter_config.json", unsloth_training_method="lora", lorap_lr_ratio=16, use_mora=False)
    assert score(llm, folder) == score(llm, folder) == score(llm, original)
    assert caplog.text.count("Ignoring 'lorap_lr_ratio', 'unsloth_training_method' in") == 1


def test_bias_is_refused_only_where_there_are_biases_to_train(llm, tiny, tmp_path):
    request, model = write_adapter(tiny("qwen3"), tmp_path / "a", bias="all", init_lora_weights="mica")
    ours = score(LLM(tiny("qwen3"), enable_lora=True, dtype="float32"), request.lora_path)
    np.testing.assert_allclose(ours, peft_logprobs(model, TOKENS), atol=0.001)
    with pytest.raises(RequestError, match="'bias' to 'all'"):
        score(llm, write_adapter(tiny("qwen2"), tmp_path / "b", bias="all")[0].lora_path)


@pytest.mark.parametrize(
    ("base", "is_other"),
    [
        ("Qwen/Tiny-1B-Instruct", False),
        ("unsloth/tiny-1b-instruct-unsloth-bnb-4bit", False),
        ("/data/Tiny-1B-Instruct-GPTQ-Int4/", False),
        (None, False),
        ("Qwen/Tiny-1B", True),
        ("Qwen/Tiny-Coder-1B-Instruct", True),
    ],
)
def test_another_base_is_reported(tiny, folder, tmp_path, caplog, base, is_other):
    edit_json(folder / "adapter_config.json", base_model_name_or_path=base)
    score(LLM(copy_checkpoint(tiny("qwen2"), tmp_path / "Tiny-1B-Instruct-AWQ"), enable_lora=True), folder)
    assert (f"trained on {base!r}, but the model is" in caplog.text) == is_other


@pytest.mark.parametrize("filename", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_its_own_template_is_used(llm, folder, filename):
    usual = chat(llm, None).prompt
    assert chat(llm, folder).prompt == usual
    (folder / filename).write_text(OWN if filename.endswith(".jinja") else json.dumps({"chat_template": OWN}))
    assert (chat(llm, folder).prompt, chat(llm, None).prompt) == ("Q: Hi<|endoftext|>A:", usual)
    assert chat(llm, folder, chat_template="{{ messages[0].content }}").prompt == "Hi"


def test_its_own_end_token_and_the_option_that_overrules_it(qwen_copy, folder):
    (qwen_copy / "chat_template.jinja").write_text("{{ messages[0].content }}")
    edit_json(folder / "tokenizer_config.json", chat_template=OWN, eos_token="<|im_end|>", pad_token="<|PAD|>")
    llm = LLM(qwen_copy, enable_lora=True)
    results = [(one.prompt, one.outputs[0].finish_reason) for one in (chat(llm, folder), chat(llm, None))]
    assert results == [("Q: Hi<|im_end|>A:", "stop"), ("Hi", "length")]
    assert chat(LLM(qwen_copy, enable_lora=True, chat_template="{{ messages[0].role }}"), folder).prompt == "user"


def test_a_template_with_tokens_that_the_model_lacks_is_reported(llm, tiny, folder, caplog):
    tokenizer = tokenizers.Tokenizer.from_file(str(tiny("qwen2") / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|asks|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(OWN.replace("Q: ", "<|asks|>"))
    chat(llm, folder)
    assert "the token '<|asks|>' as id 263" in caplog.text
    assert chat(LLM(tiny("qwen2"), enable_lora=True, tokenizer=folder), folder).prompt_token_ids[0] == 263


def test_square_experts_from_an_early_peft(tmp_path):
    """As in gpt-oss's published sizes. PEFT 0.17 writes the same tensors for it as today's, and no version."""
    base = write_tiny(tmp_path / "base", "gpt-oss", intermediate_size=72)
    parameters = ["experts.gate_up_proj", "experts.down_proj"]
    _, model = write_adapter(base, tmp_path / "a", target_modules=["q_proj"], target_parameters=parameters)
    llm, config = LLM(base, enable_lora=True, dtype="float32"), tmp_path / "a" / "adapter_config.json"
    edit_json(config, drop=["peft_version"])
    np.testing.assert_allclose(score(llm, config.parent), peft_logprobs(model, TOKENS), atol=0.001)
    edit_json(config, peft_version="0.19.0")
    with pytest.raises(RequestError, match="leaves open which way round"):
        score(llm, config.parent)


def test_a_training_runs_folder_lists_its_checkpoints(llm, folder):
    shutil.copytree(folder, folder.with_name("b"))
    with pytest.raises(RequestError, match=r"one of its folders: \S+/a, \S+/b\."):
        score(llm, folder.parent)


def test_a_server_chats_by_each_adapters_template_and_reads_none_outside_its_root(tiny, folder, tmp_path):
    linked = shutil.copytree(folder, folder.with_name("linked"))
    for path in (folder / "chat_template.jinja", tmp_path / "outside.jinja"):
        path.write_text(OWN)
    (linked / "chat_template.jinja").symlink_to(tmp_path / "outside.jinja")
    flags = "--enable-lora", "--lora-modules", f"a={folder}", "--lora-root", folder.parent, "--num-threads", 1
    with Server(tiny("qwen2"), *flags) as server:
        reply = server.post("/v1/chat/completions", model="a", messages=HI, max_tokens=1)
        assert reply["usage"]["prompt_tokens"] == len("Q: Hi.A:")
        assert server.post("/tokenize", model="a", messages=HI)["count"] == len("Q: Hi.A:")
        assert (
            server.http.post("/v1/load_lora_adapter", json={"lora_name": "b", "lora_path": "linked"}).status_code == 400
        )
