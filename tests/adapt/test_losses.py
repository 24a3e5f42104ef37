import jax
import numpy as np
import scipy.special

from tts_jax.adapt import losses


def pooled_pair(vocabulary):
    target, draft = 2 * np.random.default_rng(0).standard_normal((2, vocabulary), np.float32)
    p, q = scipy.special.softmax([target, draft], axis=-1)
    order = np.argsort(-p)
    return target, draft, *(np.append(x[order[:64]], x[order[64:]].sum()) for x in (p, q))


def test_losses_are_taken_over_the_top_tokens_and_a_remainder():
    for vocabulary in (8, 300):
        target, draft, p, q = pooled_pair(vocabulary)
        summary = losses.Summary.of(target)
        np.testing.assert_allclose(losses.kl(summary, draft), scipy.special.rel_entr(p, q).sum(), rtol=1e-5)
        np.testing.assert_allclose(
            losses.acceptance(summary, draft), -np.log(np.minimum(p, q).sum()), rtol=1e-5
        )


def test_tokens_that_the_drafter_lacks_leave_the_gradient_finite():
    summary = losses.Summary.of(np.array([1, 2, 3, -np.inf, -np.inf], np.float32))
    gradient = jax.grad(losses.kl, 1)(summary, np.zeros(3, np.float32))
    np.testing.assert_allclose(gradient, 1 / 3 - scipy.special.softmax([1, 2, 3]), atol=1e-6)
