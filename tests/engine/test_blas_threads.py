"""Commands limit BLAS to one thread and restore the previous limit."""

import scipy.linalg  # noqa: F401
from threadpoolctl import threadpool_info, threadpool_limits

from formlets.engine.executor import Executor


def get_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_limit_lasts_until_last_command_exits(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS")
    with threadpool_limits(2, "blas"):
        first = Executor()
        first.__enter__()
        with Executor():
            first.__exit__(None, None, None)
            assert get_thread_counts() == {1}
        assert get_thread_counts() == {2}


def test_blas_thread_count_from_environment_is_preserved(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    with threadpool_limits(2, "blas"), Executor():
        assert get_thread_counts() == {2}
