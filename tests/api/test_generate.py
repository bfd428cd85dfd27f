"""`LLM` as scripts use it."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.checkpoints import (
    END_OF_TEXT,
    IM_END,
    IM_START,
    SMOL,
    VOCAB_SIZE,
    copy_checkpoint,
    edit_json,
    edit_tensors,
)
from support.scoring import complete, random_tokens
from support.servers import wait_for

from headrace import LLM, GenerationError, HeadraceError, SamplingParams

HI = [{"role": "user", "content": "Hi"}]


def test_results_keep_their_order_and_vllm_s_shape(qwen):
    prompts = ["abc", {"prompt": "de"}, {"prompt_token_ids": np.array([1, 2])}]
    params = [SamplingParams(max_tokens=count, ignore_eos=True, logprobs=2, prompt_logprobs=1) for count in (9, 1, 4)]
    results = qwen.generate(prompts, params, use_tqdm=False)
    assert [(r.prompt, r.prompt_token_ids) for r in results] == [
        ("abc", [97, 98, 99]),
        ("de", [100, 101]),
        (None, [1, 2]),
    ]
    assert [(len(r.outputs[0].token_ids), r.outputs[0].finish_reason) for r in results] == [
        (n, "length") for n in (9, 1, 4)
    ]
    first, output = results[0], results[0].outputs[0]
    assert first.prompt_logprobs[0] is None
    assert first.prompt_logprobs[1][98].decoded_token == "b"
    assert all({1, 2} <= {entry.rank for entry in step.values()} for step in output.logprobs)
    chosen = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.cumulative_logprob == pytest.approx(sum(chosen))
    assert qwen.generate([]) == []


def test_a_real_model_answers(smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    output = smol.chat(question, SamplingParams(temperature=0, max_tokens=200))[0].outputs[0]
    assert "Paris" in output.text
    assert (output.finish_reason, output.stop_reason, output.token_ids[-1]) == ("stop", None, 2)
    assert len(smol.chat(HI, SamplingParams(max_tokens=0))[0].prompt_token_ids) == 31


def test_progress_goes_to_standard_error(qwen, capsys):
    qwen.generate("a")
    captured = capsys.readouterr()
    assert (captured.out, "Generating" in captured.err) == ("", True)


def test_a_stream_joins_to_the_whole(qwen):
    params = SamplingParams(n=2, seed=1, max_tokens=80, temperature=2, logprobs=0, ignore_eos=True)
    deltas = list(qwen.stream("x", params))
    for whole in qwen.generate("x", params)[0].outputs:
        own = [delta for delta in deltas if delta.index == whole.index]
        assert "".join(delta.text for delta in own) == whole.text
        assert whole.text == qwen.get_tokenizer().decode(whole.token_ids, skip_special_tokens=True)
        assert [step for delta in own for step in delta.logprobs] == whole.logprobs
        assert [delta.finish_reason for delta in own] == [None] * 79 + ["length"]
        assert max(whole.token_ids) >= len(qwen.get_tokenizer())  # spare rows, which have no text


def test_streams_interleave_and_cancel_when_dropped(qwen):
    params = SamplingParams(temperature=0, max_tokens=500, ignore_eos=True)
    first, second = qwen.stream("a", params), qwen.stream("b", params)
    tokens = [next(stream).token_ids[0] for _ in range(5) for stream in (first, second)]
    assert tokens[1::2] == complete(qwen, "b", max_tokens=5, ignore_eos=True).token_ids
    first.close()
    del second
    assert (qwen.stats()["num_running"], qwen.stats()["kv_cache_tokens_in_use"]) == (0, 0)


def test_another_thread_can_close_a_stream_while_it_runs(slow_model):
    llm = LLM(slow_model[0], load_format="dummy", num_threads=1, max_num_batched_tokens=16)
    stream = llm.stream("a" * 90_000)
    with ThreadPoolExecutor(1) as reader:
        deltas = reader.submit(list, stream)
        wait_for(lambda: llm.stats()["num_running"])
        stream.close()
        assert deltas.result(60) == []
    assert (llm.stats()["num_running"], llm.stats()["kv_cache_tokens_in_use"]) == (0, 0)


def test_prompts_that_share_parameters_share_their_bans(qwen, monkeypatch):
    tokenizer, texts = qwen.get_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, *others: texts.append(text) or encode(text, *others))
    qwen.generate([[1], [2], [3]], SamplingParams(bad_words=["ab"], max_tokens=1))
    assert texts == [" ab", "ab"]


def test_only_prompts_with_one_salt_share_a_prefix(qwen):
    prompts = [{"prompt_token_ids": random_tokens(40, 77), "cache_salt": salt} for salt in "aba"]
    assert [qwen.generate(prompt)[0].num_cached_tokens for prompt in prompts] == [0, 0, 32]


def test_n_samples_differ_and_repeat_only_with_a_seed(qwen):
    def sample(seed):
        outputs = qwen.generate("Hello", SamplingParams(n=4, seed=seed, max_tokens=32, ignore_eos=True))[0].outputs
        assert [output.index for output in outputs] == [0, 1, 2, 3]
        return [tuple(output.token_ids) for output in outputs]

    assert len(set(sample(7))) == 4
    assert sample(7) == sample(7)
    assert sample(None) != sample(None)


def test_the_engine_s_seed_repeats_a_script(tiny):
    first, second = (
        [complete(llm, "a", temperature=1) for _ in "ab"] for llm in (LLM(tiny("qwen2"), seed=3) for _ in "ab")
    )
    assert first == second
    assert first[0] != first[1]


def test_logprobs_ignore_bias_filters_and_temperature(qwen):
    raw = complete(qwen, "a", logprobs=-1, max_tokens=1).logprobs[0]
    assert len(raw) == VOCAB_SIZE
    steered = complete(qwen, "a", logprobs=0, max_tokens=1, temperature=0.3, top_k=1, logit_bias={"65": 100})
    assert steered.logprobs == [{65: raw[65]}]


def test_stop_strings_and_ids(qwen):
    a = {"logit_bias": {97: 100}, "max_tokens": 9}
    assert (complete(qwen, "x", stop="aaa", **a).text, complete(qwen, "x", stop="aaa", **a).stop_reason) == ("", "aaa")
    assert complete(qwen, "x", stop=["aaa"], include_stop_str_in_output=True, **a).text == "aaa"
    assert complete(qwen, "x", stop="aa", min_tokens=4, **a).text == "aaa"
    assert complete(qwen, "x", stop="ab", **a).text == "a" * 9
    stopped = complete(qwen, "x", stop_token_ids=[97], ignore_eos=True, **a)
    assert (stopped.text, stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == ("", [97], "stop", 97)
    assert next(qwen.stream("x", SamplingParams(stop="z" * 40, **a))).text == "a"
    assert qwen.stats()["num_running"] == 0


def test_min_tokens_and_ignore_eos(qwen):
    ending = {"logit_bias": {END_OF_TEXT: 100}}
    assert complete(qwen, "x", **ending).token_ids == [END_OF_TEXT]
    assert complete(qwen, "x", min_tokens=5, **ending).token_ids.index(END_OF_TEXT) == 5
    assert complete(qwen, "x", ignore_eos=True, skip_special_tokens=False, **ending).text == "<|endoftext|>" * 16


def test_end_tokens_come_from_all_three_files(qwen_copy):
    edit_json(qwen_copy / "config.json", eos_token_id=10)
    edit_json(qwen_copy / "generation_config.json", eos_token_id=[11, 12])
    edit_json(qwen_copy / "tokenizer_config.json", eos_token={"content": "<|im_end|>"})
    llm = LLM(qwen_copy, generation_config="none")
    reasons = [complete(llm, "x", logit_bias={token: 100}).finish_reason for token in (10, 11, 12, IM_END, 13)]
    assert reasons == ["stop"] * 4 + ["length"]


def test_request_beats_model_beats_engine_default(qwen, qwen_copy, caplog):
    edit_json(qwen_copy / "generation_config.json", repetition_penalty=1.3)
    llm, long = LLM(qwen_copy), {"max_tokens": 60, "ignore_eos": True}
    assert "repetition_penalty=1.3" in caplog.text
    assert llm.get_default_sampling_params() == SamplingParams(repetition_penalty=1.3)
    plain = complete(qwen, "x", **long)
    assert complete(llm, "x", **long) == complete(qwen, "x", repetition_penalty=1.3, **long) != plain
    assert complete(llm, "x", repetition_penalty=1.0, **long) == plain
    assert complete(LLM(qwen_copy, generation_config="vllm"), "x", **long) == plain


@pytest.mark.parametrize("family", ["qwen2", "qwen3.5"])
def test_resetting_the_prefix_cache_forgets_prompts_and_spares_a_stream(tiny, family):
    llm, prompt = LLM(tiny(family), max_num_batched_tokens=16), random_tokens(70)
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    first, second = (llm.generate(prompt, params)[0] for _ in range(2))
    llm.reset_prefix_cache()
    third = llm.generate(prompt, params)[0]
    assert [result.num_cached_tokens for result in (first, second, third)] == [0, 64, 0]
    streamed = []
    for delta in llm.stream(prompt, params):
        streamed += delta.token_ids
        llm.reset_prefix_cache()
    assert streamed == first.outputs[0].token_ids == llm.generate(prompt, params)[0].outputs[0].token_ids
    assert llm.stats()["kv_cache_tokens_in_use"] == 0


@pytest.mark.parametrize("limit", ["max_model_len", "kv_cache_tokens"])
def test_max_tokens_is_a_ceiling(tiny, limit):
    llm = LLM(tiny("qwen2"), **{limit: 64})
    for length, count in ((56, 8), (64, 0)):
        output = complete(llm, random_tokens(length), max_tokens=10**30, ignore_eos=True, top_k=10**30)
        assert (len(output.token_ids), output.finish_reason) == (count, "length")


def test_qwen_without_a_template_gets_chatml(qwen):
    params = SamplingParams(logit_bias={IM_START: 100})
    (result,) = qwen.chat(HI, params)
    assert result.prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert result.outputs[0].token_ids == [IM_START]
    assert qwen.generate("Hi", params)[0].outputs[0].finish_reason == "length"
    assert len(qwen.chat([HI, HI], params)) == 2


def test_nan_fails_only_its_own_request(tiny, tmp_path):
    edit_tensors(copy_checkpoint(tiny("qwen3"), tmp_path), lambda t: t["model.embed_tokens.weight"][5].fill_(np.nan))
    llm, params = LLM(tmp_path), SamplingParams(temperature=0, logit_bias={5: -100})
    with pytest.raises(GenerationError, match=r"Prompt 0 failed.*NaN") as failure:
        llm.generate([[1, 5, 2], [1, 2]], params)
    bad, good = (result.outputs[0] for result in failure.value.outputs)
    assert bad.finish_reason == "error"
    assert good == llm.generate([1, 2], params)[0].outputs[0]
    with pytest.raises(GenerationError):
        list(llm.stream([5]))


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_the_llm_works_after_an_interrupted_step(tiny, failure, monkeypatch):
    llm, params = LLM(tiny("qwen2")), SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    prompt = random_tokens(100)
    bystander = llm.stream("a", params)
    tokens = next(bystander).token_ids
    engine = llm._engine.client.core
    step = engine.backend.step

    def failing(batch):
        if failure is MemoryError:
            raise MemoryError
        os.kill(os.getpid(), signal.SIGINT)
        return step(batch)

    with monkeypatch.context() as patch:
        patch.setattr(engine.backend, "step", failing)
        with pytest.raises(failure):
            llm.generate(prompt, params)
    fresh = LLM(tiny("qwen2"))
    assert llm.generate(prompt, params)[0].outputs == fresh.generate(prompt, params)[0].outputs
    assert tokens + [delta.token_ids[0] for delta in bystander] == fresh.generate("a", params)[0].outputs[0].token_ids
    assert llm.stats()["kv_cache_tokens_in_use"] == 0


@pytest.mark.parametrize("num_calls", range(1, 30))
def test_a_signal_handlers_exception_leaves_no_lock_held_and_ctrl_c_working(qwen, num_calls):
    calls, usual = itertools.count(1), signal.signal(signal.SIGINT, signal.default_int_handler)

    def raise_on_entry(*_):  # where Python runs handlers
        if next(calls) == num_calls:
            raise TimeoutError

    def ask_twice():
        sys.settrace(raise_on_entry)
        return qwen.stats(), qwen.stats()

    try:
        with pytest.raises(TimeoutError) as caught:  # which keeps the frames alive
            ask_twice()
        assert not qwen._engine._lock.locked(), caught.traceback
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGINT, usual)


def test_an_idle_llm_sleeps_and_a_dropped_one_frees_its_threads(tiny):
    process = psutil.Process()
    gc.collect()
    before = {thread.id for thread in process.threads()}
    llm = LLM(tiny("qwen2"), num_threads=4)
    complete(llm, [1, 2, 3])
    workers = {thread.id for thread in process.threads()} - before
    assert len(workers) == 3
    deadline = time.monotonic() + 30
    while any(psutil.Process(worker).status() != psutil.STATUS_SLEEPING for worker in workers):
        assert time.monotonic() < deadline
    reference = weakref.ref(llm)
    del llm
    assert reference() is None
    while workers & {thread.id for thread in process.threads()}:
        assert time.monotonic() < deadline


def test_a_closed_llm_says_so(tiny):
    with LLM(tiny("qwen2")) as llm:
        stream = llm.stream("a")
    for use in (lambda: llm.generate("a"), lambda: next(stream)):
        with pytest.raises(HeadraceError, match="closed"):
            use()


def test_memory_stays_near_the_weights_and_torch_is_never_imported(real):
    script = """
        import sys, psutil, headrace
        llm = headrace.LLM(sys.argv[1], quantization="int4")
        llm.generate(list(range(2000)), headrace.SamplingParams(max_tokens=1, prompt_logprobs=1))
        stats = llm.stats()
        peak = next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM"))
        print(peak - stats["weight_bytes"] - 2000 * stats["kv_cache_bytes_per_token"], "torch" in sys.modules)
    """
    if sys.platform != "linux":
        pytest.skip("the peak is read from /proc")
    overhead, has_torch = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script), real(SMOL)]).split()
    assert (int(overhead) < 300e6, has_torch) == (True, b"False")  # all the logits at once would take 393 MB
