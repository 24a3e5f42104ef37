import functools
import types

import jax
import pytest

from tests.support import guarded
from tts_jax.ops.cpu import calls, machines

# AVX-512 without BF16 only mixes the forms of the other two.
_MACHINES = [
    pytest.param(name, marks=pytest.mark.full if place and name.startswith("avx512") else ())
    for place, name in enumerate(machines.runnable())
]


@pytest.fixture(scope="module", params=_MACHINES)
def machine(request):
    """Each instruction set that this CPU can run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(machines.LIMIT_VARIABLE, request.param)
        jax.clear_caches()
        yield machines.chosen()
    jax.clear_caches()


@pytest.fixture(scope="module")
def kernels(machine):
    """The kernels as functions of NumPy arrays, between guard pages."""

    def run(operation, *arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(calls, "_call", guarded.call)
            return operation(*arguments)

    names = (
        "linear",
        "transposed",
        "attention",
        "cached",
        "slopes",
        "write",
        "zeros",
        "softmax",
        "logsumexp",
        "largest",
    )
    return types.SimpleNamespace(**{name: functools.partial(run, getattr(calls, name)) for name in names})
