"""Limits on memory, and chunks that fit them."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import envs
from jaxdp._internal import chunks, memory
from jaxdp.sweeps import program

MIB = 2**20


@pytest.mark.parametrize(
    "line, folder, names",
    [
        ("0::/job/step", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/job/step",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_the_limit_of_an_enclosing_group_counts(line, folder, names, tmp_path, monkeypatch):
    for group, limit in ("job", 300 * MIB), ("job/step", "max"):
        (path := tmp_path / folder / group).mkdir(parents=True)
        (path / names[0]).write_text(f"{limit}\n")
        (path / names[1]).write_text(f"{200 * MIB}\n")
        (path / "memory.stat").write_text(f"anon 5\n{names[2]} {20 * MIB}\n")
    (tmp_path / "own").write_text(f"3:cpu:/\n{line}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.host_bytes() == 120 * MIB
    with pytest.raises(MemoryError, match="0.1 GiB is free"):
        envs.gamblers_problem(goal=2000)


def test_the_limit_of_a_slurm_job_counts(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "20")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert memory.host_bytes() == 0


def test_what_the_host_builds_is_not_checked_against_the_card(monkeypatch):
    monkeypatch.setattr(memory, "device_bytes", lambda: MIB)
    memory.require_memory(100 * MIB, "a table", "")
    with pytest.raises(MemoryError):
        memory.require_memory(100 * MIB, "a result", "", on_device=True)


def sizes_of_chunks(monkeypatch, largest=np.inf):
    sizes, call = [], program._Program.__call__

    def limited(self, indices):
        if len(indices) > largest:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        sizes.append(len(indices))
        return call(self, indices)

    monkeypatch.setattr(program._Program, "__call__", limited)
    return sizes


def test_a_chunk_that_runs_out_of_memory_is_halved(monkeypatch):
    sizes = sizes_of_chunks(monkeypatch, 5)
    table = jaxdp.sweep(lambda x: {"y": 2 * x}, x=np.arange(64.0))
    np.testing.assert_array_equal(table["y"], 2 * np.arange(64))
    assert 2 < max(sizes) <= 5
    sizes_of_chunks(monkeypatch, 0)
    with pytest.raises(MemoryError, match="one point"):
        jaxdp.sweep(lambda x: {"y": 2 * x}, x=np.arange(2.0))


def test_a_chunk_that_runs_out_of_memory_while_compiling_is_halved(monkeypatch):
    compile_for = program._Program._compile

    def limited(self, size):
        if size > 5:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return compile_for(self, size)

    monkeypatch.setattr(program._Program, "_compile", limited)
    table = jaxdp.sweep(lambda x: {"y": 2 * x}, x=np.arange(64.0))
    np.testing.assert_array_equal(table["y"], 2 * np.arange(64))


def test_chunks_are_sized_from_the_compilers_figure(monkeypatch):
    """The guess from the trace is far too high here, since the large array is never written."""
    monkeypatch.setattr(chunks, "device_bytes", lambda: 64 * MIB)
    for module in chunks, program:
        monkeypatch.setattr(module, "on_cpu", lambda: False)
    sizes = sizes_of_chunks(monkeypatch)
    table = jaxdp.sweep(lambda x: {"y": (x + jax.numpy.ones(10**5))[0]}, x=np.arange(64.0))
    assert sizes == [64] and table["y"][-1] == 64
