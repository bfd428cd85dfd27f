"""An adapter for which a rank has no memory fails its own request, and the split goes on."""

import pytest
from support.adapters import write_adapter

from headrace import LLM, GenerationError, LoRARequest, SamplingParams

# While the file FULL exists, the rank whose turn it is runs out: before the adapter is sent, or as it is packed.
SHORTAGE = """
import os
from headrace.backends.cpu.adapters import AdapterTables
from headrace.core import resources

def is_full(when):
    return os.path.exists(FULL) and open(FULL).read() == f"{when} {os.getpid()}"

def pack(self, *arguments, usual=AdapterTables._pack):
    if is_full("packing"):
        raise MemoryError
    return usual(self, *arguments)

AdapterTables._pack = pack
resources.available_memory = lambda usual=resources.available_memory: 0 if is_full("sending") else usual()
"""


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_rank_without_room_for_an_adapter(tiny, qwen, tmp_path, monkeypatch, split):
    full = tmp_path / "full"
    (tmp_path / "sitecustomize.py").write_text(f"FULL = {str(full)!r}\n{SHORTAGE}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    write_adapter(tiny("qwen2"), tmp_path / "adapter")
    adapter, params = LoRARequest("a", 1, tmp_path / "adapter"), SamplingParams(temperature=0, logprobs=0)
    with LLM(tiny("qwen2"), enable_lora=True, **{split: 2}) as llm:
        last_rank = llm._engine.client.core.backend._workers._workers[-1].process.pid
        for when in ("sending", "packing"):
            full.write_text(f"{when} {last_rank}")
            with pytest.raises(GenerationError, match="no memory for the adapter") as failure:
                llm.generate(["a", "b"], params, lora_request=[None, adapter])
            assert failure.value.outputs[0].outputs == qwen.generate("a", params)[0].outputs
        full.unlink()
        (wanted,) = LLM(tiny("qwen2"), enable_lora=True).generate("b", params, lora_request=adapter)
        assert llm.generate("b", params, lora_request=adapter)[0].outputs == wanted.outputs
