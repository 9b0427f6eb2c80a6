"""Numba's cache follows a kernel's dependencies, and compiled models are freed."""

import gc
import importlib
import re
import sys
import weakref
from pathlib import Path

import pytest
import sympy as sp

from dynamics.shooting import machine_code

ROOT = Path(__file__).parents[3]
CALLEE = """
from dynamics.runtime.compilation import compile_kernel
OFFSET = {offset}
@compile_kernel()
def scale(x):
    return {factor} * x
"""
CALLER = """
from dynamics.runtime.compilation import compile_kernel
from cached_callee import {name}
@compile_kernel()
def compute(x):
    return {formula}
"""


@pytest.mark.parametrize(
    ("name", "formula", "before", "after"), [("scale", "scale(x)", 10, 15), ("OFFSET", "x + OFFSET", 6, 12)]
)
def test_cached_kernel_follows_imported_module(tmp_path, monkeypatch, name, formula, before, after):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "cached_caller.py").write_text(CALLER.format(name=name, formula=formula))

    def run_version(factor, offset):
        (tmp_path / "cached_callee.py").write_text(CALLEE.format(factor=factor, offset=offset))
        importlib.invalidate_caches()
        kernel = importlib.import_module("cached_caller").compute
        value = kernel(5)
        del sys.modules["cached_caller"], sys.modules["cached_callee"]
        return value, sum(kernel.stats.cache_hits.values())

    assert run_version(2, 1) == (before, 0)
    assert run_version(2, 1) == (before, 1)
    assert run_version(3, 7) == (after, 0)


def test_every_cached_kernel_uses_compile_kernel():
    sources = [
        path for package in ("dynamics", "pinn", "discover", "pipelines") for path in (ROOT / package).rglob("*.py")
    ]
    assert [path.name for path in sources if re.search(r"\bcache=True", path.read_text())] == ["compilation.py"]


def test_machine_code_lives_only_while_cached_or_in_use(monkeypatch):
    engines, create_engine = [], machine_code.llvm.create_mcjit_compiler

    def record_engine(*arguments):
        engine = create_engine(*arguments)
        engines.append(weakref.ref(engine))
        return engine

    monkeypatch.setattr(machine_code.llvm, "create_mcjit_compiler", record_engine)
    x = sp.Symbol("x")
    in_use = machine_code.compile_program((x + 0.12345,), (x,), range(1))
    for index in range(100):
        machine_code.compile_program((x + index + 0.54321,), (x,), range(1))
    gc.collect()
    assert engines[0]() is not None
    assert sum(engine() is not None for engine in engines) <= 65
    del in_use
    gc.collect()
    assert engines[0]() is None
