"""Each instruction set's kernels, bit for bit against the portable ones. Any that the processor lacks is emulated."""

import os
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.programs import ISAS

from headrace.backends.cpu import _native

ROOT = Path(__file__).parents[2]
NATIVE = ROOT / "tests/native"
_TABLE = (ROOT / "csrc/simd/instruction_sets.cmake").read_text()
_ROWS = re.findall(r'^instruction_set\((\w+)\s+(\w+)\s+(\w+)\s+"(.*?)"', _TABLE, re.MULTILINE)
_ARCHITECTURES = {isa: architecture for isa, architecture, _, _ in _ROWS}
_BASES = {isa: base for isa, _, base, _ in _ROWS}
_FLAGS = {isa: flags.split() for isa, _, _, flags in _ROWS}


def toolchain(isa):
    """The compiler with its flags and the emulator, or what is missing."""
    if _ARCHITECTURES[isa] == "aarch64":
        if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
            return "install g++-aarch64-linux-gnu and qemu-user"
        return ["aarch64-linux-gnu-g++", "-O1", "-static", *_FLAGS[isa]], ["qemu-aarch64", "-cpu", "max"]
    if "avx2" not in ISAS:
        return f"this {platform.machine()} processor lacks AVX2"
    twins = f"-I{NATIVE / 'twins'}"
    if isa == "amx" and "avx512" in ISAS:
        return ["c++", "-O1", twins, *_FLAGS["avx512"]], []
    if subprocess.run(["c++", "-E", "-"], input=b"#include <simde/x86/avx512.h>", capture_output=True).returncode:
        return "install libsimde-dev"
    # Optimised, the emulated AVX-512 takes minutes to compile.
    return ["c++", "-O0", twins, *_FLAGS["avx2"], "-include", NATIVE / "simde_gaps.h", "-Wno-psabi"], []


@pytest.fixture(scope="module")
def digests(tmp_path_factory):
    """By instruction set, its digests or why it cannot run."""
    folder = tmp_path_factory.mktemp("kernels")
    found = {isa: _native.digest_kernels(isa, True) if isa in ISAS else toolchain(isa) for isa in _FLAGS}
    emulated = {isa: tools for isa, tools in found.items() if isinstance(tools, tuple)}
    # Each base has a test of its own, so the portable kernels, which compile fastest, stand in for those of x86.
    bases = {isa: "neon" if _BASES[isa] == "neon" else "portable" for isa in emulated if _BASES[isa] != "none"}

    def build(compiler, isa, *arguments):
        flags = ["-std=c++20", "-ffp-contract=off", "-fno-math-errno", f"-I{ROOT / 'csrc'}"]
        names = [f"-DHEADRACE_ISA={isa}", f'-DHEADRACE_SIMD_HEADER="simd/{isa}.h"']
        subprocess.run([*compiler, *flags, *names, *arguments], check=True, cwd=folder)

    def compile_kernels(isa):
        compiler = emulated[isa][0] if isa in emulated else ["c++", "-O1"]
        source = ROOT / "csrc/kernels" / ("integer_table.cpp" if isa in bases else "table.cpp")
        build(compiler, isa, f"-DHEADRACE_BASE={bases.get(isa)}", "-c", source, "-o", f"{isa}.o")

    def run(isa):
        compiler, emulator = emulated[isa]
        objects = [f"{name}.o" for name in (isa, bases.get(isa)) if name]
        build(compiler[:1], isa, "-O1", "-static", NATIVE / "print_digests.cpp", *objects, "-o", isa)
        return subprocess.run([*emulator, folder / isa], check=True, capture_output=True, text=True).stdout.splitlines()

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(compile_kernels, {*emulated, *bases.values()}))
        return found | dict(zip(emulated, threads.map(run, emulated), strict=True))


def test_the_table_has_a_row_for_each_vector_layer():
    assert set(_FLAGS) == {path.stem for path in (ROOT / "csrc/simd").glob("*.h")} - {"common"}
    assert [isa for isa in _FLAGS if isa in ISAS] == ISAS


@pytest.mark.parametrize("isa", [isa for isa in _FLAGS if isa != "portable"])
def test_every_kernel_gives_the_portable_bits(digests, isa):
    if isinstance(digests[isa], str):
        pytest.skip(f"cannot run {isa}: {digests[isa]}")
    assert len({line.split()[-1] for line in digests["portable"]}) > 700
    assert digests[isa] == digests["portable"]
