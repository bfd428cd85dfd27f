"""Adapters with random weights, written by PEFT."""

import warnings

import peft
import torch
import transformers

from headrace import LoRARequest

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


def write_adapter(base, folder, *, seed=0, kind="CausalLM", size=0.5, virtual_tokens=0, loading=None, **settings):
    """Its request, and the PEFT model that it was saved from."""
    torch.manual_seed(seed)
    model = getattr(transformers, f"AutoModel{kind and 'For'}{kind}").from_pretrained(
        base, dtype=torch.float32, **loading or {}
    )
    if virtual_tokens:
        config = peft.PromptTuningConfig(num_virtual_tokens=virtual_tokens, **{"task_type": "CAUSAL_LM"} | settings)
    else:
        config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(model, config).eval()
        with torch.no_grad():
            for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
                parameter += torch.randn_like(parameter) * size * max(16, parameter.shape[-1]) ** -0.5
        model.save_pretrained(folder)
    return LoRARequest(folder.name, seed + 1, folder), model


def peft_logprobs(model, token_ids):
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([token_ids])).logits[0, -len(token_ids) : -1]
    return logits.log_softmax(-1)[range(len(token_ids) - 1), token_ids[1:]].numpy()
