"""`quantize` harms no file, and its copy is no more readable than the original."""

import os

import pytest
from support import pinned, seeded

from headrace.quantizer.options import QuantizeOptions
from headrace.quantizer.run import quantize


@pytest.fixture
def model(tmp_path):
    previous = os.umask(0o022)
    yield seeded.write_checkpoint(tmp_path / "model", pinned.QWEN2, seeded.tensors_of(pinned.QWEN2))
    os.umask(previous)


def modes_after(model, out):
    quantize(str(model), str(out), QuantizeOptions(method="rtn"))
    return out.stat().st_mode & 0o777, {path.stat().st_mode & 0o777 for path in out.iterdir()}


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "expected"),
    [
        (0o755, 0o644, (0o755, {0o644})),
        (0o755, 0o600, (0o700, {0o600})),
        (0o755, 0o640, (0o750, {0o640})),
        (0o700, 0o644, (0o700, {0o600})),
    ],
)
def test_the_copy_of_a_private_model_is_private(model, tmp_path, folder_mode, file_mode, expected):
    model.chmod(folder_mode)
    (model / "model.safetensors").chmod(file_mode)
    assert modes_after(model, tmp_path / "out") == expected


def test_an_empty_folder_keeps_its_mode(model, tmp_path):
    (tmp_path / "out").mkdir(0o700)
    assert modes_after(model, tmp_path / "out")[0] == 0o700


def test_a_file_in_a_folder_with_the_working_name_stays(model, tmp_path):
    (tmp_path / ".out.partial").mkdir()
    (tmp_path / ".out.partial/notes").write_text("mine")
    modes_after(model, tmp_path / "out")
    assert [path.name for path in (tmp_path / ".out.partial").iterdir()] == ["notes"]
