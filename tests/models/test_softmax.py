import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tts_jax.models import softmax
from tts_jax.models.cache import KeyValues


def inputs(capacity, spans):
    """Two rows of 40 queries in 4 heads. Each row sees a span of the cache, and the block so far."""
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    cached, fresh = (KeyValues(*normal((2, 2, 2, slots, 8))) for slots in (capacity, 40))
    visible = np.array([[np.isin(range(capacity), range(*span))] * 40 for span in spans])
    return normal((2, 4, 40, 8)), ((cached, visible), (fresh, np.array([np.tri(40, dtype=bool)] * 2)))


def reference(queries, sources):
    keys, values = (jnp.concatenate([x[part] for x, _ in sources], 2).swapaxes(1, 2) for part in range(2))
    mask = jnp.concatenate([visible for _, visible in sources], -1)[:, None]
    return jax.nn.dot_product_attention(queries.swapaxes(1, 2), keys, values, mask=mask).swapaxes(1, 2)


@pytest.mark.parametrize("spans", [[(0,), (0,)], [(256,), (3,)], [(700, 1027), (257,)]])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 1e-2)])
def test_tiles_give_plain_attention(spans, dtype, tolerance):
    given = inputs(1027, spans)
    result = jax.jit(softmax.in_tiles, static_argnums=0)(dtype, *given)
    np.testing.assert_allclose(result, reference(*given), atol=tolerance)


def test_a_query_may_see_late_slots_alone():
    queries, sources = inputs(1024, [(600, 700), (9,)])
    sources[1][1][0] = False
    result = softmax.attend(queries, sources, jnp.float32)
    np.testing.assert_allclose(result, reference(queries, sources), atol=1e-5)


def test_tiles_past_the_visible_slots_are_not_read():
    queries, sources = inputs(1024, [(256,), (9,)])
    expected = reference(queries, sources)
    sources[0][0].values[:, :, 256:] = np.nan
    np.testing.assert_allclose(softmax.attend(queries, sources, jnp.float32), expected, atol=1e-5)


def test_a_long_cache_still_has_a_gradient():
    queries, sources = inputs(1024, [(600,), (9,)])
    ours, expected = (
        jax.jit(jax.grad(lambda x, attend=attend: jnp.sin(attend(x, sources)).sum()))(queries)
        for attend in (functools.partial(softmax.attend, precision=jnp.float32), reference)
    )
    np.testing.assert_allclose(ours, expected, atol=1e-5)
