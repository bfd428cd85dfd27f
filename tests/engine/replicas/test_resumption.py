"""An engine that is given a request's earlier tokens goes on with the bits that the first one would have given."""

from dataclasses import replace
from functools import partial

import pytest
from support import pinned, seeded, seeded_qwen_vl, seeded_whisper
from support.processors import Counting

from headrace import LoRARequest, SamplingParams, StructuredOutputsParams

PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7}
SCHEMA = {"type": "object", "properties": {"wheel": {"type": "string", "minLength": 9}}, "required": ["wheel"]}
params = partial(SamplingParams, max_tokens=20, logprobs=2, ignore_eos=True)


def text_model(folder, config):
    seeded.write_tokenizer(seeded.write_checkpoint(folder, config, seeded.tensors_of(config)))
    return folder


def check(llm, prompt, settings, **keywords):
    """The requests are as the front end makes them, with any seed that it has drawn."""
    client, requests = llm._engine.client, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "add", lambda new, add=client.add: (requests.extend(new), add(new)))
        llm.generate([prompt] * len(settings), settings, use_tqdm=False, **keywords)

    def run(request):
        llm.reset_prefix_cache()
        client.add([request])
        updates = []
        while not (updates and updates[-1].finish_reason):
            updates += client.updates()
        return [(update.samples, update.finish_reason) for update in updates]

    for request in requests:
        whole = run(request)
        token_ids = tuple(sample.token_id for (sample,), _ in whole)
        assert len(whole) > 6
        for count in (1, 6, len(whole) - 1):
            assert run(replace(request, output_token_ids=token_ids[:count])) == whole[count:]


@pytest.mark.parametrize("config", [pinned.QWEN2 | pinned.WINDOW, pinned.QWEN3_NEXT], ids=["window", "recurrent"])
def test_every_kind_of_sampling(tmp_path, config):
    settings = [
        params(temperature=0),
        params(n=2, **PENALTIES),
        params(structured_outputs=StructuredOutputsParams(json=SCHEMA), ignore_eos=False),
        params(structured_outputs=StructuredOutputsParams(regex="[a-zé]{9}!"), ignore_eos=False),
        params(min_tokens=9, stop_token_ids=[5], logit_bias={5: 50.0}),
        params(allowed_token_ids=[64, 65], bad_words=["aa", "bbb"], logit_bias={64: 9.0}),
        params(logits_processors=[Counting]),
    ]
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    with pinned.load(text_model(tmp_path, config), speculative_config=drafts) as llm:
        check(llm, pinned.SHORT, settings)


def test_adapters(tmp_path):
    lora = seeded.write_lora(tmp_path / "lora", seeded.tensors_of(pinned.QWEN2))
    tuned = seeded.write_prompt_tuning(tmp_path / "tuned", pinned.HIDDEN)
    with pinned.load(text_model(tmp_path, pinned.QWEN2), enable_lora=True) as llm:
        adapters = [LoRARequest("lora", 1, lora), LoRARequest("tuned", 2, tuned)]
        check(llm, pinned.SHORT, [params(**PENALTIES)] * 2, lora_request=adapters)


def test_images_and_their_coordinates(tmp_path):
    prompt = seeded_qwen_vl.write_model(tmp_path, "qwen3_vl", pinned.family("qwen3_vl_text", pinned.THREE_AXES))
    with pinned.load(tmp_path) as llm:
        check(llm, prompt, [params(detokenize=False)])


def test_speech(tmp_path):
    with pinned.load(seeded_whisper.write_whisper(tmp_path)) as llm:
        check(llm, seeded_whisper.heard(seeded_whisper.babble("short", 1.5)), [params(max_tokens=9)])
