"""That the server's benchmarks run and count the right things. No test depends on a speed."""

import sys

import pytest

from benchmarks import serving, soak

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def _quick_compilation(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


def test_a_short_soak_has_every_kind_of_request_and_no_fault():
    *_, last = soak.measure(requests=100, clients=4, batch_size=2, cases=10)
    kinds = [last[name] for name in ("right", "sampled", "cancelled", "refused")]
    assert (sum(kinds), all(kinds)) == (100, True)
    assert [last[name] for name in ("logged failures", "left running", "compilations")] == [0, 0, 0]


def test_every_arm_is_timed_with_each_number_of_clients(target, tmp_path):
    # It stands in for llama-server, and so drops the six words that size that.
    (peer := tmp_path / "peer").write_text(
        f"#!{sys.executable}\nimport sys\nfrom tts_jax.cli.main import app\napp(['serve', *sys.argv[7:]])"
    )
    peer.chmod(0o755)
    arm = f"--model {target} --drafter none --batch-size 2"
    sizes = {"clients": [1, 2], "count": 1, "max_tokens": 8, "trials": 1}
    *speeds, over_http, bound = serving.measure(
        str(target), "ngram", **sizes, llama_server=peer, llama_arm=[arm]
    )
    assert [row["clients"] for row in speeds] == [1, 2] * 4
    assert [row["tts-jax serve over it"] == 1 for row in speeds] == [True] * 2 + [False] * 6
    assert min(over_http["median ms"], bound["median ms"]) > 0
