"""Runs the tests that say whether a device computes rightly. It is also the pytest plugin for that."""

import collections
import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import pytest

from benchmarks.bandwidth import cores
from tts_jax.errors import Error

FILES = (
    "tests/ops",
    "tests/models/test_parity.py",
    "tests/decoding/test_law.py",
    "tests/verify",
    "tests/core/test_sampling.py",
    "tests/models/test_experts.py",
    "tests/models/test_deltanet.py",
)
"""Kernels, parity with transformers, and distributions."""

_CPU_ONLY = Path("tests/ops/test_library.py")


def run(report: Callable[[str, str], None], selection: Sequence[str] = FILES) -> None:
    """Reports each test's name and outcome as it ends. The tests that download a model are left out."""
    os.chdir(Path(__file__).parents[1])
    # Their time goes to compiling, so several processes share a GPU. A TPU takes only one.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    workers = 1 if importlib.util.find_spec("libtpu") else min(cores() // 2, 8)
    options = ["-p", __name__, "-m", "not real and not full", f"--ignore={_CPU_ONLY}", "--tb=short"]
    options += [f"--numprocesses={workers}"] if workers > 1 else []
    reporter = _Reporter(report)
    status = pytest.main([*options, *selection], plugins=[reporter])
    if status != pytest.ExitCode.OK:
        counts = ", ".join(f"{count} {outcome}" for outcome, count in reporter.counts.items())
        raise Error(f"pytest ended with {pytest.ExitCode(status).name}: {counts or 'no test ran'}")


class _Reporter:
    def __init__(self, report: Callable[[str, str], None]) -> None:
        self._report = report
        self.counts = collections.Counter[str]()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            if report.failed:
                # pytest would keep the cause for its summary, which the deadline may cut off.
                print(report.longreprtext, flush=True)
            self.counts[report.outcome] += 1
            self._report(report.nodeid, report.outcome)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Leaves out the tests of a CPU's kernels, and compiles the rest as the product's programs are."""
    if jax.default_backend() != "cpu":
        items[:] = [item for item in items if "machine" not in getattr(item, "fixturenames", ())]
        jax.config.update("jax_disable_most_optimizations", False)
