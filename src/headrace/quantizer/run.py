"""From the source's files to the new folder. One layer and the sample's activations are all that is in memory."""

import shutil
from pathlib import Path

import numpy as np

from headrace.core.errors import ModelError, OptionError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.progress import progress_bar
from headrace.loading.from_transformers import copy_small_files
from headrace.loading.match_tensors import bind
from headrace.loading.model import Model
from headrace.loading.ngram_tables import bind_ngram_tables
from headrace.loading.readers import Folder
from headrace.program.ops import Experts
from headrace.quantizer.calibration import SEQUENCE_TOKENS, sample_sequences, with_random_tokens
from headrace.quantizer.destination import limit_access, new_folder
from headrace.quantizer.grid import Grid
from headrace.quantizer.methods import Quantizer, matrices_of
from headrace.quantizer.options import QuantizeOptions
from headrace.quantizer.output import Output
from headrace.quantizer.walk import Matrix
from headrace.weights.floats import Floats

# Beside those that the tokenizer and the pooling settings are read from.
_COPIED_FILES = (
    *("generation_config.json", "vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json", "LICENSE"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)


def quantize(name: str, out: str, options: QuantizeOptions) -> None:
    with new_folder(out) as folder:
        model = Model(
            EngineOptions(
                model=name, revision=options.revision, download_dir=options.download_dir, skip_memory_check=True
            )
        )
        if not isinstance(origin := model.origin, Folder) or origin.is_tensorrt:
            raise ModelError(f"{name} is not in transformers' layout. Quantise the checkpoint that it was made from.")
        sequences, checkpoint = _sample(model, options), model.open_checkpoint()
        if checkpoint.scheme.method:
            raise ModelError(f"{name} is already quantised. Start from its float original.")
        copy_small_files(origin.files, folder, with_tokenizer=True)
        for filename in _COPIED_FILES:
            if path := origin.find(filename):
                shutil.copyfile(path, folder / filename)

        options = options.suited_to(has_experts=any(isinstance(op, Experts) for op in model.program.ops))
        program = bind_ngram_tables(bind(model.program, checkpoint, model.family.other_tensor_names), checkpoint)
        matrices = matrices_of(program)
        output = Output(folder, checkpoint, matrices, options)
        total = sum(matrix.weight.shape[-2] * matrix.num_inputs for matrix in matrices)
        with np.errstate(all="ignore"), progress_bar("Quantising", total) as advance:

            def write(matrix: Matrix, grid: Grid, levels: Floats) -> None:
                output.add(matrix, grid, levels, quantizer.scale_type)
                advance(levels.size, matrix.weight.name)

            quantizer = Quantizer(program, matrices, checkpoint, options, write)
            quantizer.run(sequences)
        output.finish(origin.config(), quantizer.vectors, quantizer.levels)
        model.check_unchanged()
        limit_access(folder, origin.weight_files)


def _sample(model: Model, options: QuantizeOptions) -> list[list[int]]:
    if not (options.is_calibrated and options.calibration):
        if options.calibration:
            logger.info("Ignoring --calibration: --method %s uses none.", options.method)
        return []
    if model.tokenizer is None:
        raise OptionError(f"{model.options.model} has no tokenizer to read --calibration with. Use --method rtn.")
    length = min(SEQUENCE_TOKENS, model.max_model_len)
    sequences = sample_sequences(
        Path(options.calibration), model.tokenizer, options.calibration_tokens, length, options.seed
    )
    model.check_token_ids(sequences)
    vocab_size = min(model.tokenizer.vocab_size, model.shape.vocab.size)
    return with_random_tokens(sequences, vocab_size, options.seed)
