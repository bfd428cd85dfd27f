"""Tiny random encoders, written by transformers, and the files that sentence-transformers saves beside a model."""

import json
import string

import gguf
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.checkpoints import edit_json, randomize

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

CONTEXT = 200  # more than one span of attention
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation
VOCAB = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *_CHARACTERS, *(f"##{character}" for character in _CHARACTERS)]
_SIZES = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 6}
CONFIGS = {
    "bert": _SIZES | {"max_position_embeddings": CONTEXT},
    "roberta": _SIZES | {"max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-2},
    "xlm-roberta": _SIZES | {"max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1, "hidden_act": "gelu_new"},
    "distilbert": {"dim": 96, "hidden_dim": 128, "n_layers": 2, "n_heads": 6, "max_position_embeddings": CONTEXT},
}


def write_encoder(folder, name, kind="", **overrides):
    """Its tokenizer has a token for each character."""
    config = transformers.AutoConfig.for_model(name, vocab_size=len(VOCAB), pad_token_id=1, **CONFIGS[name] | overrides)
    model = getattr(transformers, f"AutoModel{kind and 'For'}{kind}").from_config(config)
    randomize(model)
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({token: index for index, token in enumerate(VOCAB)}, unk_token="[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    joining = tokenizers.processors.RobertaProcessing if "roberta" in name else tokenizers.processors.BertProcessing
    tokenizer.post_processor = joining(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(VOCAB[:4])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def their_outputs(folder, inputs, kind="", max_length=None, model=None):
    """transformers' hidden states or logits for each text or pair."""
    model = model or getattr(transformers, f"AutoModel{kind and 'For'}{kind}").from_pretrained(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length or 1 << 20)
    outputs = []
    for encoding in tokenizer.encode_batch(inputs):
        tensors = {"input_ids": torch.tensor([encoding.ids])}
        if model.config.model_type == "bert":
            tensors["token_type_ids"] = torch.tensor([encoding.type_ids])
        with torch.no_grad():
            outputs.append(model(**tensors)[0][0].numpy())
    return outputs


def write_modules(folder, *modules, **settings):
    """Each module is its kind, its config and any tensors. `settings` are those of the whole model."""
    listing = []
    for index, (kind, config, *tensors) in enumerate(modules):
        path = "" if kind == "Transformer" else f"{index}_{kind}"
        listing.append({"type": f"sentence_transformers.models.{kind}", "path": path})
        if config:
            (folder / path).mkdir(exist_ok=True)
            edit_json(folder / path / ("config.json" if path else "sentence_bert_config.json"), **config)
        if tensors:
            save_file(tensors[0], folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listing))
    edit_json(folder / "config_sentence_transformers.json", **settings)
    return folder


def write_encoder_gguf(source, path, pooling_type=None):
    """As llama.cpp converts and then quantises it, but in float32 and without a tokenizer."""
    config = transformers.AutoConfig.from_pretrained(source)
    tensors = load_file(source / "model.safetensors")
    writer, names = gguf.GGUFWriter(path, "bert"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(_SIZES["hidden_size"])
    writer.add_feed_forward_length(_SIZES["intermediate_size"])
    writer.add_block_count(_SIZES["num_hidden_layers"])
    writer.add_head_count(_SIZES["num_attention_heads"])
    writer.add_layer_norm_eps(getattr(config, "layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    if pooling_type is not None:
        writer.add_pooling_type(pooling_type)
    for name, tensor in tensors.items():
        name = name.removeprefix(f"{config.model_type}.")
        name = name.replace("classifier.", "classifier.out_proj.") if name.rpartition(".")[0] == "classifier" else name
        if not name.startswith("pooler."):
            values = tensor[-CONTEXT:] if "position" in name else tensor.squeeze(0) if tensor.ndim == 2 else tensor
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
