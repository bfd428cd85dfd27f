"""A beam goes on from its parent's last token, with the result that reading its whole prompt gives."""

from contextlib import closing
from dataclasses import replace

import pytest
from support.engines import open_engine, run_requests, samples_of
from support.scoring import random_tokens

from headrace.core.request import Request


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {"kv_cache_dtype": "int8"}),
        ("qwen3.5", {}),
        ("qwen2-window", {"pipeline_parallel_size": 2, "num_threads": 1}),
        ("qwen2-window", {"backend": "torch"}),
        ("qwen3.5", {"backend": "reference"}),
    ],
    ids=str,
)
def test_beams_share_their_blocks_without_prefix_caching(tiny, name, options):
    plain = open_engine(tiny(name), dtype="float32", kv_cache_dtype=options.get("kv_cache_dtype", "auto"))
    beams = [random_tokens(58)]
    with closing(open_engine(tiny(name), dtype="float32", enable_prefix_caching=False, **options)) as engine:
        for step in range(9):
            requests = [
                Request(id=index, prompt_token_ids=beam, max_tokens=1, num_logprobs=2, is_beam=True)
                for index, beam in enumerate(beams)
            ]
            results = run_requests(engine, requests)
            expected = run_requests(plain, [replace(request, is_beam=False) for request in requests])
            for updates, others in zip(results, expected, strict=True):
                assert updates[0].num_cached_tokens == (57 + step if step else 0)
                ours, theirs = (dict(samples_of(one)[0].top) for one in (updates, others))
                assert ours == (pytest.approx(theirs, abs=0.001) if "backend" in options else theirs)
            beams = [[*beams[0], step], [*beams[0], 99], [*beams[-1], 100]]
        assert engine.stats()["kv_cache_tokens_in_use"] == 0
