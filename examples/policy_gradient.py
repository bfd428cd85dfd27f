"""A small policy-gradient loop. Headrace samples the rollouts, and PyTorch learns from them.

    pip install torch transformers
    python examples/policy_gradient.py HuggingFaceTB/SmolLM2-135M

The model is rewarded for cheerful words. The loop is REINFORCE, with each prompt's mean reward as the baseline.
"""

import argparse
import re

import torch
from transformers import AutoModelForCausalLM

from headrace import LLM, SamplingParams

PROMPTS = ["The weather today is", "I think this film was", "My new job is", "The food here tastes"]
CHEERFUL = r"(?i)\b(good|great|nice|fine|lovely|wonderful|amazing|excellent|beautiful|happy|fun|delicious|perfect)\b"


def sample(llm, params):
    """Each rollout's prompt, its completion, and the logprobs with which that completion's tokens were sampled."""
    return [
        (result.prompt_token_ids, output, logprobs_of(output.token_ids, output.logprobs))
        for result in llm.generate(PROMPTS, params, use_tqdm=False)
        for output in result.outputs
    ]


def logprobs_of(token_ids, entries):
    return [entry[token].logprob for token, entry in zip(token_ids, entries, strict=True)]


def rescore(llm, rollouts):
    """Reads each rollout as one prompt, with nothing of its sampling left in the cache."""
    llm.reset_prefix_cache()
    prompts = [{"prompt_token_ids": [*prompt, *output.token_ids]} for prompt, output, _ in rollouts]
    results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    return [
        logprobs_of(output.token_ids, result.prompt_logprobs[len(prompt) :])
        for (prompt, output, _), result in zip(rollouts, results, strict=True)
    ]


def trainers_logprobs(policy, rollouts):
    """[rollout, token], with gradients. Padding comes last, where a causal model does not see it."""
    rows = [torch.tensor([*prompt, *output.token_ids]) for prompt, output, _ in rollouts]
    token_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    logits = policy(token_ids[:, :-1]).logits
    logprobs = -torch.nn.functional.cross_entropy(logits.flatten(0, 1), token_ids[:, 1:].flatten(), reduction="none")
    return torch.stack(
        [
            own[len(prompt) - 1 :][: len(output.token_ids)]
            for own, (prompt, output, _) in zip(logprobs.view(len(rows), -1), rollouts, strict=True)
        ]
    )


def train(model, steps, group_size, max_tokens, learning_rate, pattern):
    """Yields each step's mean reward, and the largest gap between a sampled logprob and the trainer's."""
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), learning_rate)
    # With no generation config, nothing such as top_k stands between the logprobs and the samples.
    llm = LLM(model, dtype="float32", generation_config="none", max_model_len=256)
    for step in range(steps):
        params = SamplingParams(n=group_size, max_tokens=max_tokens, ignore_eos=True, logprobs=0, seed=step)
        rollouts = sample(llm, params)
        sampled = [logprobs for *_, logprobs in rollouts]
        assert rescore(llm, rollouts) == sampled  # exactly, to the last bit
        llm.sleep(level=2)  # the trainer gets the engine's memory

        rewards = torch.tensor([float(bool(re.search(pattern, output.text))) for _, output, _ in rollouts])
        groups = rewards.view(len(PROMPTS), group_size)
        advantages = (groups - groups.mean(1, keepdim=True)).view(-1, 1)
        logprobs = trainers_logprobs(policy, rollouts)
        (-advantages * logprobs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

        llm.update_weights(policy.state_dict())
        llm.wake_up()
        yield rewards.mean().item(), (logprobs - torch.tensor(sampled)).abs().max().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="A hub name or a folder.")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--group-size", type=int, default=8, help="Rollouts for each prompt.")
    parser.add_argument("--max-tokens", type=int, default=6)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--pattern", default=CHEERFUL, help="A rollout is rewarded if it matches this.")
    for step, (reward, gap) in enumerate(train(**vars(parser.parse_args())), 1):
        print(f"Step {step}: reward {reward:.2f}. Rescoring is exact. PyTorch is within {gap:.1e}.", flush=True)
