"""Compilation into an empty cache. This file runs first, so that other tests reuse its kernels."""

import os
import shutil
import subprocess
import sys

import pytest

from formlets.kernels import jit

pytestmark = pytest.mark.slow


def copy_kernel(index, directory):
    """Copy a compiled kernel. Its index is written last and atomically, as other processes may read it."""
    if (directory / index.name).exists():
        return
    directory.mkdir(exist_ok=True)
    for version in index.parent.glob(f"{index.stem}.*.nbc"):
        shutil.copy(version, directory)
    shutil.copy(index, temporary_path := directory / f"{index.name}.copy")
    temporary_path.replace(directory / index.name)


def copy_kernels_to_default_cache(root):
    """Copy the kernels that the default cache lacks from the cache at `root`, to avoid recompiling."""
    if (cache := jit.ensure_cache_directory()) is None:
        return
    for index in (root / cache.name).glob("*/*.nbi"):
        # Numba names an index module.function-line.py314.nbi.
        function = index.name.partition("-")[0].rpartition(".")[2]
        jit._save_with_lock(copy_kernel, cache / f"{function}.saving", index, cache / index.parent.name)


def test_freshly_compiled_and_cached_kernels_agree(tmp_path):
    environment = os.environ | {"FORMLETS_CACHE_DIR": str(tmp_path)}
    script = (
        "import formlets; shapes = formlets.read(formlets.sample())[:4];"
        "runs = [formlets.encode(shapes, method=m, progress=True) for m in ('descent', 'refined')];"
        "print([run.error.values.tolist() for run in runs])"
    )
    fresh, cached = (
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True, env=environment
        )
        for _ in range(2)
    )
    assert fresh.stdout == cached.stdout
    assert ["Compiling" in result.stderr for result in (fresh, cached)] == [True, False]
    copy_kernels_to_default_cache(tmp_path)
