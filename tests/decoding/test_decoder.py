import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import tts_jax
from tests.support import reference, tiny
from tts_jax import Sampling, Status

KEY = jax.random.key(0)
GREEDY = Sampling(0.0)
PROMPTS = [[3], [1, 2, 3, 1, 2, 3, 1, 2], list(range(40, 100))]


def run(decoder, weights, sampling=GREEDY, prompts=PROMPTS, max_tokens=40, **options):
    return tts_jax.rollout(
        decoder, weights, KEY, *reference.padded(prompts), sampling, max_tokens=max_tokens, **options
    )


DRAFTERS = {
    "frozen": {},
    "adapting": {"learner": tts_jax.Learner(tts_jax.clipped_adam(1e-2)), "stride": 1},
    "ngram": {},
}


@pytest.mark.parametrize(
    ("drafter", "length", "drafts", "family"),
    reference.pairwise(DRAFTERS, [1, 2, 4, 15], [1, 3], ["llama", "qwen3"]),
)
def test_greedy_text_is_that_of_transformers(drafter, length, drafts, family):
    target = tiny.model(family)
    small = "ngram" if drafter == "ngram" else tiny.model(family, noise=0.15)
    result = run(
        *reference.speculating(target, small, drafts=drafts, draft_length=length, **DRAFTERS[drafter])
    )
    assert result.mask.all()
    for prompt, answer in zip(PROMPTS, reference.answers(result), strict=True):
        reference.assert_greedy(target, prompt, answer)
    assert drafter == "ngram" or (result.rounds < 40).all()


def test_plain_decoding_after_a_prompt_of_several_chunks():
    target, prompts = tiny.model(), [list(range(200)) * 3, [5]]
    result = run(*reference.speculating(target, "none"), prompts=prompts)
    assert result.rounds.tolist() == [40, 40]
    for prompt, answer in zip(prompts, reference.answers(result), strict=True):
        reference.assert_greedy(target, prompt, answer)


@pytest.fixture(scope="module")
def pair():
    return reference.speculating(tiny.model(), tiny.model(noise=0.15), drafts=3, draft_length=4, stride=2)


@pytest.mark.full
def test_a_row_is_the_same_alone_and_in_a_batch(pair):
    together = reference.answers(
        run(*pair, Sampling(jnp.array([1.0, 0, 0.5]), max_tokens=jnp.array([3, 40, 40])))
    )
    assert together[1] == reference.answers(run(*pair, prompts=PROMPTS[1:2]))[0]
    assert list(map(len, together)) == [3, 40, 40]


def test_log_probabilities_agree_with_teacher_forcing(pair):
    result = run(*pair, Sampling(0.8, top_k=20))
    for prompt, answer, ours in zip(PROMPTS, reference.answers(result), result.logprobs, strict=True):
        forced = scipy.special.log_softmax(reference.logits(tiny.model(), prompt + answer), axis=-1)
        np.testing.assert_allclose(ours, forced[len(prompt) - 1 + np.arange(40), answer], atol=1e-4)


def test_a_penalty_sees_its_own_path_and_no_other(pair):
    settings = {"repetition_penalty": 1.3, "presence_penalty": 0.7}
    result = run(*pair, Sampling(0.0, **settings))
    assert reference.answers(result) != reference.answers(run(*pair))
    for prompt, answer in zip(PROMPTS, reference.answers(result), strict=True):
        scores = reference.logits(tiny.model(), prompt + answer)[len(prompt) - 1 :]
        assert answer == [
            reference.processed(scores[i], prompt, answer[:i], settings).argmax() for i in range(40)
        ]


@pytest.mark.parametrize("rule", ["spectr-gbv", "coupled", "gbv"])
def test_a_drafter_equal_to_the_target_is_always_accepted(rule):
    pair = reference.speculating(
        tiny.model(), tiny.model(), rule=rule, drafts=1 + (rule != "gbv"), draft_length=4
    )
    sampling = Sampling(jnp.array([0, 0.7, 1.5]), top_k=30, repetition_penalty=1.2)
    assert run(*pair, sampling).rounds.tolist() == [8, 8, 8]


def test_nan_from_the_target_fails_its_row_alone(pair):
    decoder, weights = pair
    table = weights.target["model.embed_tokens.weight"].at[77].set(jnp.nan)
    spoiled = weights._replace(target={**weights.target, "model.embed_tokens.weight": table})
    result = run(decoder, spoiled, prompts=[[77, 1, 2], [1, 77], [3]], max_tokens=2)
    assert result.status.tolist() == [Status.FAILED, Status.FAILED, Status.CAPPED]
    assert result.mask.sum(-1).tolist() == [0, 0, 2]


def test_a_bad_id_or_length_fails_its_row_alone(pair):
    (decoder, weights), good = pair, run(*pair, max_tokens=2, prompts=[[77, 1, 2], [1, 77], [3]])
    for token, length in [(10**6, 3), (256, 3), (-100, 3), (2**32 + 5, 3), (1, 4), (1, -1), (1, 2**32 + 1)]:
        tokens, lengths = np.array([[77, token, 2], [1, 77, -100], [3, 10**6, 0]]), np.array([length, 2, 0])
        result = tts_jax.rollout(*pair, KEY, tokens, lengths, GREEDY, max_tokens=2)
        assert result.status.tolist() == [Status.FAILED, Status.CAPPED, Status.IDLE]
        assert reference.answers(result) == [[], reference.answers(good)[1], []]
        state = decoder.init(weights, KEY, tokens, lengths, GREEDY._replace(max_tokens=2), capacity=5)
        assert state.status.tolist() == [Status.FAILED, Status.RUNNING, Status.IDLE]


def test_text_stays_right_far_past_the_drafters_positions():
    target = tiny.model()
    pair = reference.speculating(target, tiny.model(noise=0.15, max_position_embeddings=32))
    reference.assert_greedy(target, [3], reference.answers(run(*pair, prompts=[[3]], max_tokens=128))[0])


@pytest.mark.full
def test_a_full_row_waits_for_grow_and_a_reset_row_starts_afresh(pair):
    decoder, weights = pair
    step, target = decoder.step, tiny.model()
    state = decoder.init(weights, KEY, [[1, 2, 3], [4, 5, 6]], [3, 3], GREEDY, capacity=6)
    for _ in range(3):
        state, _ = step(weights, state)
    assert state.transcript.lengths.tolist() == [6, 6]
    assert state.status.tolist() == [Status.RUNNING] * 2

    state = decoder.reset(weights, decoder.grow(state, 64), jnp.array([False, True]), state.keys, GREEDY)
    state = decoder.extend(weights, state, jnp.array([[0, 0], [8, 9]]), jnp.array([0, 2]))
    for _ in range(3):
        state, _ = step(weights, state)
    for prompt, tokens, length in zip([[1, 2, 3], [8, 9]], *state.transcript[:2], strict=True):
        assert length >= len(prompt) + 6
        reference.assert_greedy(target, prompt, tokens[len(prompt) : length].tolist())


def test_a_prompt_that_does_not_fit_fails(pair):
    decoder, weights = pair
    state = decoder.init(weights, KEY, [[1, 2, 3]] * 2, [3, 1], GREEDY, capacity=2)
    assert state.status.tolist() == [Status.FAILED, Status.RUNNING]


@pytest.mark.full
def test_new_weights_between_rollouts_compile_nothing_and_keep_the_adapter(compilations):
    decoder, weights = reference.speculating(tiny.model(), tiny.model(noise=0.15), learner=tts_jax.Learner())
    first = run(decoder, weights)
    retrained = tiny.model(noise=0.1)
    weights = weights._replace(target=reference.in_memory(retrained)[1])

    compilations.clear()
    second = run(decoder, weights, adapter=first.adapter)
    assert not compilations
    reference.assert_greedy(retrained, PROMPTS[0], reference.answers(second)[0])
    steps = [int(result.adapter.optimizer[1][0].count[0]) for result in (first, second)]
    assert steps == [-(-first.rounds.max() // 5), steps[0] - (-second.rounds.max() // 5)]


@pytest.mark.full
def test_rollout_under_jit_with_weights_sharded_over_two_devices(pair):
    decoder, weights = pair
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("tensor",))
    sharded = jax.device_put(weights, jax.NamedSharding(mesh, jax.P("tensor")))
    jitted = jax.jit(tts_jax.rollout, static_argnames=("decoder", "max_tokens"))
    result = jitted(decoder, sharded, KEY, *reference.padded(PROMPTS), GREEDY, max_tokens=40)
    for prompt, answer in zip(PROMPTS, reference.answers(result), strict=True):
        reference.assert_greedy(tiny.model(), prompt, answer)


def abstract_state(decoder, weights, capacity=256, top_k=None):
    return jax.eval_shape(
        lambda w: decoder.init(
            w, KEY, [[1, 2]], [2], Sampling(top_p=0.9, top_k=top_k).shortlisted(), capacity=capacity
        ),
        weights,
    )


def test_state_shapes_do_not_depend_on_k_l_or_s():
    shapes = [
        abstract_state(
            *reference.speculating(tiny.model(), tiny.model(), learner=tts_jax.Learner(), **options)
        )
        for options in [{}, {"drafts": 4, "draft_length": 9, "stride": 2}]
    ]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        ("model", {"learner": tts_jax.Learner()}),
        (
            "model",
            {"learner": tts_jax.Learner(trains=tts_jax.FullWeights(), pipelined=True), "rule": "token"},
        ),
        ("model", {"rule": "spectr"}),
        ("model", {"rule": "balanced"}),
        ("model", {"rule": "gbv", "drafts": 1}),
        ("ngram", {"rule": "coupled"}),
    ],
)
def test_the_step_lowers_for_accelerators(drafter, options):
    drafter = tiny.model() if drafter == "model" else drafter
    decoder, weights = reference.speculating(tiny.model(), drafter, jnp.bfloat16, **{"drafts": 3, **options})
    exported = jax.export.export(jax.jit(decoder.step), platforms=["tpu", "cuda"])(
        weights, abstract_state(decoder, weights)
    )
    assert exported.platforms == ("tpu", "cuda")
    assert not re.findall("callback|infeed|outfeed|stablehlo.send", exported.mlir_module())


@pytest.mark.parametrize(("min_gain", "expected"), [(0, 0), (0.2, 1)])
def test_only_drafts_that_end_early_make_a_loop_of_unknown_length(min_gain, expected, monkeypatch):
    """A GPU would wait for the host in each turn of one. Its shapes have no `min_gain`."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *operands, default, **_: default(*operands))
    jax.clear_caches()
    options = {"drafts": 3, "learner": tts_jax.Learner(), "min_gain": min_gain}
    decoder, weights = reference.speculating(tiny.model(), tiny.model(), jnp.bfloat16, **options)
    program = jax.make_jaxpr(decoder.step)(weights, abstract_state(decoder, weights, top_k=20))
    jax.clear_caches()
    assert str(program).count(" while[") == expected


@pytest.mark.parametrize(
    "layers", [{}, {"family": "qwen3_moe", "num_hidden_layers": 5, "decoder_sparse_step": 2}]
)
def test_a_step_copies_no_cache_or_matrix_and_sorts_no_vocabulary(layers):
    decoder, weights = reference.speculating(
        tiny.model(vocab_size=1000, **layers),
        tiny.model(vocab_size=1000),
        jnp.bfloat16,
        drafts=2,
        min_gain=0.2,
    )
    state = abstract_state(decoder, weights, 333, 20)
    program = jax.jit(decoder.step, donate_argnums=1).lower(weights, state).compile().as_text()

    def makers(shape):
        """The kinds of instruction that give an array of this shape, in any dtype."""
        return set(re.findall(rf"= \w+\[{','.join(map(str, shape))}\]\S* ([\w-]+)\(", program))

    stacks = [x.shape for name, x in weights.target.items() if "_proj" in name]
    pools = [pages.keys.shape for pages in (*state.cache.layers, *state.drafter.cache.layers)]
    for shape in (*stacks, *pools):
        assert {"parameter"} <= makers(shape) <= {"parameter", "get-tuple-element"}, shape
    assert not any(makers(shape[1:]) | makers((1, *shape[1:])) for shape in stacks)
    assert "f32[1000,32]" not in program[program.index("\nENTRY") :]
    assert not re.findall(r"1000\].* sort\(", program)


@pytest.mark.parametrize("int8", [False, True])
def test_an_update_copies_no_stack_of_weights_or_pages(int8):
    small, learner = tiny.model(num_hidden_layers=7), tts_jax.Learner(trains=tts_jax.LoRA(rank=3))
    decoder, weights = reference.speculating(tiny.model(), small, jnp.bfloat16, learner=learner)
    weights = weights._replace(drafter=decoder.drafter.model.abstract_tensors(jnp.bfloat16, int8))
    state = abstract_state(decoder, weights, 4096)
    examples = jax.eval_shape(decoder.rounds, weights, state)[1].examples
    update = jax.jit(lambda *arguments: decoder.update(*arguments)[0].adapter)
    program = update.lower(weights, state, examples).compile().as_text()
    for shape in ("7,96,32", "7,128,2,32,16"):
        assert f"{shape}]" in program
        assert not re.findall(rf"{shape}\]\S* (?:copy|fusion)\(", program)


def test_with_top_k_a_rule_sees_only_the_shortlist():
    widths = set()

    def spy(key, tree, draft_probs, target_probs):
        widths.update([draft_probs.shape[-1], target_probs.shape[-1]])
        return tts_jax.verify.token(key, tree, draft_probs, target_probs)

    decoder, weights = reference.speculating(tiny.model(), tiny.model(), rule=spy)
    jax.eval_shape(decoder.step, weights, abstract_state(decoder, weights, top_k=20))
    assert widths == {65}


def test_impossible_decoders_are_refused():
    model = reference.in_memory(tiny.model())[0]
    gbv = {"drafter": tts_jax.ModelDrafter(model), "rule": "gbv"}
    for options, cause in [
        ({"drafts": 0}, "drafts"),
        ({"rule": "x"}, "rule"),
        ({"learner": tts_jax.Learner()}, "learner"),
        ({**gbv, "drafts": 2}, "one draft"),
        ({**gbv, "learner": tts_jax.Learner()}, "must stay frozen"),
        ({**gbv, "min_gain": 0.1}, "the same length"),
        ({**gbv, "drafter": tts_jax.NgramDrafter()}, "token by token"),
    ]:
        with pytest.raises(tts_jax.InputError, match=cause):
            tts_jax.decoder(model, **options)
