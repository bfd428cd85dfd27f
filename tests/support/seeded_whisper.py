"""A tiny Whisper whose windows last two seconds, and sounds for it. As in seeded.py, alter no value."""

import io
import json
import shutil
import subprocess
import wave

import numpy as np
import pytest
import tokenizers

from support import seeded

RATE = 16000
MARKERS = "endoftext startoftranscript en de fr translate transcribe startoflm startofprev nospeech notimestamps"
IDS = {name: 256 + index for index, name in enumerate(MARKERS.split())}
FIRST_TIMESTAMP = IDS["notimestamps"] + 1
OPENING = [IDS[name] for name in ("startoftranscript", "en", "transcribe", "notimestamps")]
_WIDTH, _FFN = 64, 96
CONFIG = {
    "model_type": "whisper",
    "architectures": ["WhisperForConditionalGeneration"],
    "vocab_size": FIRST_TIMESTAMP + 101,
    "d_model": _WIDTH,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": _FFN for side in ("encoder", "decoder")},
    "max_source_positions": 100,
    "max_target_positions": 24,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), IDS["endoftext"]),
    "decoder_start_token_id": IDS["startoftranscript"],
}


def write_whisper(folder):
    shapes = {
        "encoder.conv1.weight": (_WIDTH, 80, 3),
        "encoder.conv2.weight": (_WIDTH, _WIDTH, 3),
        "encoder.embed_positions.weight": (CONFIG["max_source_positions"], _WIDTH),
        "decoder.embed_positions.weight": (CONFIG["max_target_positions"], _WIDTH),
        "decoder.embed_tokens.weight": (CONFIG["vocab_size"], _WIDTH),
        **{f"encoder.conv{number}.bias": (_WIDTH,) for number in (1, 2)},
    }
    for side, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        modules = {"final_layer_norm": (_WIDTH,), "fc1": (_FFN, _WIDTH), "fc2": (_WIDTH, _FFN)}
        for name in attentions:
            modules |= {f"{name}.{part}_proj": (_WIDTH, _WIDTH) for part in ("q", "k", "v", "out")}
            modules[f"{name}_layer_norm"] = (_WIDTH,)
        modules = {f"layers.{index}.{name}": shape for index in range(2) for name, shape in modules.items()}
        for name, shape in (modules | {"layer_norm": (_WIDTH,)}).items():
            shapes[f"{side}.{name}.weight"] = shape
            if "k_proj" not in name:
                shapes[f"{side}.{name}.bias"] = shape[:1]
    tensors = {f"model.{name}": seeded.tensor(name, shape) for name, shape in shapes.items()}
    for number in (1, 2):
        tensors[f"model.encoder.conv{number}.weight"] /= np.float32(8)
    seeded.write_checkpoint(folder, CONFIG, tensors)
    generation = {"decoder_start_token_id": OPENING[0], "suppress_tokens": [1, 2], "begin_suppress_tokens": [220]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    seeded.write_tokenizer(folder)
    described = json.loads((folder / "tokenizer.json").read_text()) | {"added_tokens": []}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(described))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in IDS])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def babble(name, seconds):
    """Noise in bursts of 0.4 seconds, with as long a pause after each."""
    count = int(seconds * RATE)
    return seeded.uniform(name, (count,)) / np.float32(4) * (np.arange(count) // 6400 % 2 == 0)


def heard(samples, token_ids=OPENING):
    return {"prompt_token_ids": token_ids, "multi_modal_data": {"audio": (samples, RATE)}}


def wav(samples):
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return data.getvalue()


def spoken(text, voice="en-us"):
    import soundfile
    import soxr

    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    data = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text])
    return soxr.resample(*soundfile.read(io.BytesIO(data), dtype="float32"), RATE)
