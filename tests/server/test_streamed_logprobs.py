import pytest

from headrace import SamplingParams
from headrace.core.batch import Sample
from headrace.core.request import Request, Update
from headrace.frontend.outputs import Generation
from headrace.server.job import Job
from headrace.server.protocols.common import StreamableReply


@pytest.mark.parametrize(("stream", "num_kept"), [(True, 0), (False, 3)])
def test_a_stream_does_not_keep_the_logprobs_that_it_has_sent(monkeypatch, stream, num_kept):
    request = Request(id=0, prompt_token_ids=[1], max_tokens=9, num_logprobs=1)
    job = Job([Generation([request], None, SamplingParams(logprobs=1), None)])
    monkeypatch.setattr(StreamableReply, "__abstractmethods__", frozenset())
    StreamableReply(job, "m", stream=stream)
    deltas = [job.process(Update(0, [Sample(token, -1.0, 1, [])], 0, 0.0)).delta for token in range(3)]
    assert [list(step) for delta in deltas for step in delta.logprobs] == [[0], [1], [2]]
    assert (len(job.choices[0].output.logprobs), deltas[-1].cumulative_logprob) == (num_kept, -3.0)
