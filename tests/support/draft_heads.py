"""Tiny checkpoints with a head for multi-token prediction, and the head's twin in PyTorch."""

import copy
import json

import torch
import transformers

from support.checkpoints import copy_checkpoint, edit_json, edit_tensors, randomize, write_tiny

_OVERRIDES = {
    "qwen3-next": {"decoder_sparse_step": 1},
    "qwen4": {"indexer_budget": 2048},
    "qwen4-moe": {"indexer_budget": 2048},
}
_BRANCH_OUTPUTS = ("o_proj", "out_proj", "down_proj", "value_proj")
_GGUF_SCOPES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


class Norm(torch.nn.Module):
    """Of each run of `size` values, with the weight 1 + w."""

    def __init__(self, width, size):
        super().__init__()
        self.weight, self.size = torch.nn.Parameter(torch.empty(width)), size

    def forward(self, x):
        runs = x.unflatten(-1, (-1, self.size))
        return (runs * (runs.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).flatten(-2) * (1 + self.weight)


class Head(torch.nn.Module):
    """Its layer is of the class of the model's own full attention. Its names are those under `mtp.`."""

    def __init__(self, trunk):
        super().__init__()
        size, self.has_streams = trunk.config.hidden_size, hasattr(trunk, "hyper_connection_mixer")
        self.layers = torch.nn.ModuleList([copy.deepcopy(_attending_layer(trunk))])
        self.pre_fc_norm_embedding = Norm(size, size)
        self.pre_fc_norm_hidden = Norm(size * getattr(trunk.config, "hc_count", 1), size)
        if self.has_streams:
            self.fc_embedding, self.fc_hidden = (torch.nn.Linear(size, size, bias=False) for _ in range(2))
            self.hyper_connection_mixer = copy.deepcopy(trunk.hyper_connection_mixer)
        else:
            self.fc, self.norm = torch.nn.Linear(2 * size, size, bias=False), Norm(size, size)

    def forward(self, embeddings, states, **of_layer):
        """The states for a further draft, and the output matrix's input."""
        embeddings, states = self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)
        if not self.has_streams:
            x = self.norm(self.layers[0](self.fc(torch.cat([embeddings, states], -1)), **of_layer))
            return x, x
        streams = self.fc_hidden(states.unflatten(-1, (-1, embeddings.shape[-1])))
        x = self.layers[0]((streams + self.fc_embedding(embeddings).unsqueeze(-2)).flatten(-2), **of_layer)
        return x, self.hyper_connection_mixer(x)


class Twin:
    """Writes the checkpoint. The model's layers add little, and the head mostly passes its embedding on.

    So the head's drafts are often right, though every weight of it counts.
    """

    def __init__(self, folder, name):
        self.folder = write_tiny(folder, name, tie_word_embeddings=False, **_OVERRIDES.get(name, {}))
        self.model = model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        self.head = head = Head(model.model).eval()
        randomize(head)
        with torch.no_grad():
            model.model.embed_tokens.weight *= 8
            for key, weight in (*model.named_parameters(), *head.named_parameters()):
                weight *= 0.015 if any(part in key for part in _BRANCH_OUTPUTS) else 1
            head.pre_fc_norm_embedding.weight.sub_(1).mul_(0.1)
            identity = torch.eye(model.config.hidden_size)
            if head.has_streams:
                head.fc_embedding.weight.mul_(0.05).add_(identity)
                head.fc_hidden.weight *= 0.05
                head.hyper_connection_mixer.load_state_dict(model.model.hyper_connection_mixer.state_dict())
            else:
                head.fc.weight.mul_(0.03)[:, : len(identity)] += identity
                head.norm.weight.mul_(0.05).add_(model.model.norm.weight)
        model.save_pretrained(folder)
        stored = {f"mtp.{key}": tensor.contiguous() for key, tensor in head.state_dict().items()}
        edit_tensors(folder, lambda tensors: tensors.update(stored))

    @torch.no_grad()
    def states(self, token_ids):
        """The model's, and the arguments that its layer of attention got."""
        trunk, found = self.model.model, {}
        reader = trunk.hyper_connection_mixer if self.head.has_streams else self.model.lm_head
        with (
            reader.register_forward_pre_hook(lambda _, given: found.update(states=given[0])),
            _attending_layer(trunk).register_forward_pre_hook(
                lambda _, __, keywords: found.update(of_layer=keywords), with_kwargs=True
            ),
        ):
            self.model(torch.tensor([token_ids]), use_cache=False)
        return found["states"], found["of_layer"]

    @torch.no_grad()
    def logits(self, token_ids, num_drafts=0):
        """Row i is for token i + 2. The last `num_drafts` tokens are read with the head's own states."""
        states, of_layer = self.states(token_ids[:-1])
        embeddings = self.model.model.embed_tokens(torch.tensor([token_ids[1:]]))
        for position in range(len(token_ids) - 1 - num_drafts, len(token_ids) - 1):
            states[:, position] = self.head(embeddings, states, **of_layer)[0][:, position - 1]
        return self.model.lm_head(self.head(embeddings, states, **of_layer)[1])[0].numpy()


def as_last_layer(source, folder):
    """A copy with the names that llama.cpp's converter gives a head, and the metadata for its file."""
    config = json.loads((copy_checkpoint(source, folder) / "config.json").read_text())
    layer = f"model.layers.{config['num_hidden_layers']}"

    def rename(tensors):
        for key in [key for key in tensors if key.startswith("mtp.")]:
            scope, _, rest = key.removeprefix("mtp.").removeprefix("layers.").partition(".")
            own = rest if scope == "0" else f"{_GGUF_SCOPES[scope]}.{rest}"
            tensors[f"{layer}.{own}{'.weight' * own.endswith('experts.down_proj')}"] = tensors.pop(key)

    edit_tensors(folder, rename)
    kinds = [*config["layer_types"], "full_attention"]
    edit_json(folder / "config.json", num_hidden_layers=len(kinds), layer_types=kinds)
    return folder


def _attending_layer(trunk):
    return next(layer for layer in trunk.layers if hasattr(layer, "self_attn"))
