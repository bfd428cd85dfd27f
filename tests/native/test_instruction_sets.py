"""The kernels of instruction sets that this processor may lack, bit for bit against the portable ones."""

import os
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.programs import ISAS

ROOT = Path(__file__).parents[2]
_TABLE = (ROOT / "csrc/simd/instruction_sets.cmake").read_text()
_ROWS = re.findall(r'^instruction_set\((\w+)\s+(\w+)\s+"(.*?)"', _TABLE, re.MULTILINE)
_ARCHITECTURES = {isa: architecture for isa, architecture, _ in _ROWS}
_FLAGS = {isa: flags.split() for isa, _, flags in _ROWS}


def toolchain(isa):
    """The compiler with its flags and the emulator, or what is missing."""
    if isa in ISAS:
        return ["c++", *_FLAGS[isa]], []
    if _ARCHITECTURES[isa] == "aarch64":
        if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
            return "install g++-aarch64-linux-gnu and qemu-user"
        return ["aarch64-linux-gnu-g++", "-static", *_FLAGS[isa]], ["qemu-aarch64", "-cpu", "max"]
    if "avx2" not in ISAS:
        return f"this {platform.machine()} processor lacks AVX2"
    if subprocess.run(["c++", "-E", "-"], input=b"#include <simde/x86/avx512.h>", capture_output=True).returncode:
        return "install libsimde-dev"
    # Optimised, the emulated AVX-512 takes minutes to compile.
    return ["c++", *_FLAGS["avx2"], "-O0", "-include", ROOT / "tests/native/simde_gaps.h", "-Wno-psabi"], []


@pytest.fixture(scope="module")
def digests(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")

    def run(isa):
        if isinstance(found := toolchain(isa), str):
            return found
        compiler, emulator = found
        flags = ["-std=c++20", "-ffp-contract=off", "-fno-math-errno", f"-I{ROOT / 'csrc'}"]
        names = [f"-DHEADRACE_ISA={isa}", f'-DHEADRACE_SIMD_HEADER="simd/{isa}.h"']
        subprocess.run(
            [
                compiler[0],
                "-O2",
                *compiler[1:],
                *flags,
                *names,
                ROOT / "tests/native/kernel_digests.cpp",
                "-o",
                folder / isa,
            ],
            check=True,
        )
        return subprocess.run([*emulator, folder / isa], check=True, capture_output=True, text=True).stdout.splitlines()

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return dict(zip(_FLAGS, threads.map(run, _FLAGS), strict=True))


def test_the_table_has_a_row_for_each_vector_layer():
    assert set(_FLAGS) == {path.stem for path in (ROOT / "csrc/simd").glob("*.h")} - {"common"}
    assert [isa for isa in _FLAGS if isa in ISAS] == ISAS


@pytest.mark.parametrize("isa", [isa for isa in _FLAGS if isa != "portable"])
def test_every_kernel_gives_the_portable_bits(digests, isa):
    if isinstance(digests[isa], str):
        pytest.skip(f"cannot run {isa}: {digests[isa]}")
    assert len({line.split()[-1] for line in digests["portable"]}) > 700
    assert digests[isa] == digests["portable"]
