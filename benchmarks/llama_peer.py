"""llama.cpp, driven through llama-cpp-python's low-level batch API."""

import ctypes
import time
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

_BATCH_ROWS = 512

# Kept at module level: llama.cpp holds the pointer for the life of the process.
SILENCE = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(SILENCE, ctypes.c_void_p())
llama_cpp.llama_backend_init()


class LlamaPeer:
    """One model and one context of `num_streams` sequences."""

    def __init__(self, path: Path, *, num_threads: int, num_streams: int, stream_tokens: int, flash: bool) -> None:
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = num_streams * stream_tokens
        params.n_seq_max = num_streams
        params.n_batch = params.n_ubatch = _BATCH_ROWS
        params.n_threads = params.n_threads_batch = num_threads
        params.flash_attn_type = int(flash)
        self._context = llama_cpp.llama_init_from_model(self._model, params)
        self._batch = llama_cpp.llama_batch_init(_BATCH_ROWS, 0, 1)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def run(self, prompts: Sequence[Sequence[int]], num_steps: int) -> tuple[float, float]:
        """Return the seconds to read `prompts`, and the seconds for `num_steps` further greedy tokens of each."""
        self._clear()
        started = time.perf_counter()
        latest = []
        for stream, prompt in enumerate(prompts):
            rows = [(token, position, stream, position == len(prompt) - 1) for position, token in enumerate(prompt)]
            for first in range(0, len(rows), _BATCH_ROWS):
                self._decode(rows[first : first + _BATCH_ROWS])
            latest.append(int(self._logits(-1).argmax()))
        prefilled = time.perf_counter()
        for step in range(num_steps):
            self._decode([(token, len(prompts[stream]) + step, stream, True) for stream, token in enumerate(latest)])
            latest = [int(self._logits(stream).argmax()) for stream in range(len(prompts))]
        return prefilled - started, time.perf_counter() - prefilled

    def score(self, tokens: Sequence[int]) -> list[float]:
        """Return the logprob of each token after the first."""
        self._clear()
        logprobs = []
        for first in range(0, len(tokens) - 1, _BATCH_ROWS):
            positions = range(first, min(first + _BATCH_ROWS, len(tokens) - 1))
            self._decode([(tokens[position], position, 0, True) for position in positions])
            for row, position in enumerate(positions):
                logits = self._logits(row).astype(np.float64)
                logits -= logits.max()
                logprobs.append(float(logits[tokens[position + 1]] - np.log(np.exp(logits).sum())))
        return logprobs

    def _clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def _decode(self, rows: Sequence[tuple[int, int, int, bool]]) -> None:
        """Each row is a token, its position, its stream, and whether its logits are wanted."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (token, position, stream, wanted) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, wanted
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _logits(self, row: int) -> NDArray[np.float32]:
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, row), (self._vocab_size,))
