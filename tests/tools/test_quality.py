"""`headrace quality`."""

import json

import pytest
import torch
import transformers
from support.checkpoints import write_tiny
from support.commands import headrace
from support.quantized import SIZES
from support.scoring import PROSE

from headrace.quantizer.options import QuantizeOptions
from headrace.quantizer.run import quantize


def test_quality_reports_what_transformers_would(tmp_path):
    original, out, text = write_tiny(tmp_path / "original", "qwen2", **SIZES), tmp_path / "out", tmp_path / "prose.txt"
    quantize(str(original), str(out), QuantizeOptions(method="rtn"))
    text.write_text("\n".join([PROSE] * 6))
    flags = ["--text", text, "--tokens", 300, "--dtype", "float32"]
    report = json.loads(headrace("quality", out, "--reference", original, "--json", *flags)[1])
    tokens = torch.tensor([list(PROSE.encode())[:300]])
    with torch.no_grad():
        ours, exact = (
            transformers.AutoModelForCausalLM.from_pretrained(one)(tokens).logits[0, :-1].log_softmax(-1)
            for one in (out, original)
        )
    true = range(299), tokens[0, 1:]
    expected = {
        "num_tokens": 299,
        "perplexity": (-ours[true].mean()).exp().item(),
        "reference_perplexity": (-exact[true].mean()).exp().item(),
        "kl_divergence": (exact.exp() * (exact - ours)).sum(-1).mean().item(),
        "top1_agreement": (ours.argmax(-1) == exact.argmax(-1)).float().mean().item(),
        "drift": (ours[true] - exact[true]).square().mean().sqrt().item(),
    }
    assert report == pytest.approx(expected, rel=1e-3)
    status, table, notices = headrace("quality", out, *flags, "--max-model-len", 100)
    assert (status, "Name the original as --reference" in notices) == (0, True)
    assert table.splitlines()[::2] == ["Tokens scored    297", "KL divergence    0.00000", "Drift            0.0000"]


def test_quality_refuses_an_empty_text(tiny, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    status, _, message = headrace("quality", tiny("qwen2"), "--text", tmp_path / "empty.txt")
    assert (status, "gives 0 tokens" in message) == (1, True)
