"""Two sets of weights for one tiny model, as a trainer has them before and after a step."""

from headrace import LLM, SamplingParams
from support import seeded

CONFIG = seeded.SIZES | {"model_type": "qwen2", "tie_word_embeddings": True, "architectures": ["Qwen2ForCausalLM"]}
OLD = seeded.tensors_of(CONFIG)
NEW = {name: seeded.tensor(f"new {name}", values.shape) for name, values in OLD.items()}
OPTIONS = {"num_threads": 1, "kv_cache_tokens": 2048}
PROMPT = "The channel that brings water to a wheel is called a headrace, and"  # several blocks
SCORED = SamplingParams(temperature=0.9, seed=3, max_tokens=6, logprobs=2, prompt_logprobs=1, ignore_eos=True)
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)  # which goes through the head's screen
LONG = SamplingParams(seed=1, max_tokens=400, ignore_eos=True)
NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"


def write(folder, tensors, config=CONFIG):
    seeded.write_tokenizer(seeded.write_checkpoint(folder, config, tensors))
    return folder


def outcome(llm, prompt=PROMPT, **keywords):
    results = llm.generate([prompt] * 2, [SCORED, GREEDY], use_tqdm=False, **keywords)
    return [(result.prompt_logprobs, result.outputs) for result in results]


def fresh(folder, prompt=PROMPT, **options):
    with LLM(folder, **OPTIONS | options) as llm:
        return outcome(llm, prompt)
