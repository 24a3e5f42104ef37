import jax
import numpy as np
import pytest

from tts_jax.models import deltanet


@pytest.mark.parametrize("solve", [deltanet._solve, deltanet._solve_by_halves])
def test_each_devices_solver_reads_only_below_the_diagonal(solve):
    matrix, right = np.random.default_rng(0).uniform(-0.3, 0.3, (2, 1, 2, 37, 37)).astype(np.float32)
    expected = np.linalg.solve(np.eye(37) + np.tril(matrix, -1), right)
    np.testing.assert_allclose(jax.jit(solve)(matrix, right), expected, atol=1e-5)
