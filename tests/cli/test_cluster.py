"""Two real processes on the loopback address."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.cli.test_resume import COMMAND
from tests.support import reference, tiny


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def launch(target, drafter, tmp_path):
    processes = []

    def start(*arguments):
        cluster = ["--coordinator", free_address(), "--processes", "2"]
        for number in "01":
            (home := tmp_path / number).mkdir(exist_ok=True)
            command = [*COMMAND, "generate", "--model", target, "--drafter", drafter, *cluster, *arguments]
            environment = os.environ | {"XDG_CACHE_HOME": str(home), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
            processes.append(
                subprocess.Popen([*command, "--process-id", number], cwd=home, env=environment, **pipes)
            )
        return processes[-2:]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def finish(processes):
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    return [json.loads(line) for line in outputs[0][0].splitlines() if line.startswith("{")], outputs[1][0]


@pytest.mark.full
def test_only_the_leader_reads_prints_and_writes(launch, tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "p.txt").write_text("hello\n")
    shape = ["--drafts", "1", "--draft-length", "2", "--save-adapter", "learned"]
    options = [
        "--raw",
        "--temperature",
        "0",
        "--max-tokens",
        "30",
        "--ignore-eos",
        "--json",
        "--output",
        "out",
    ]
    (answer,), others = finish(launch("--prompts", "p.txt", *shape, *options))
    reference.assert_greedy(tiny.model(), list(b"hello"), answer["token_ids"])
    assert answer["updates"] > 0
    assert "{" not in others
    assert [sorted(path.name for path in (tmp_path / n).glob("[lo]*")) for n in "01"] == [
        ["learned", "out"],
        [],
    ]


@pytest.mark.full
def test_processes_agree_with_no_seed_and_a_stop_string(launch):
    options = [
        "hi",
        "--ignore-eos",
        "--max-tokens",
        "100",
        *(f"--stop={x}" for x in "abcdefgh12345"),
        "--samples",
        "2",
        "--json",
    ]
    first, _ = finish(launch(*options))
    assert "stop" in [answer["finish_reason"] for answer in first]

    second, _ = finish(launch(*options, "--seed", str(first[0]["seed"])))
    assert [answer["token_ids"] for answer in second] == [answer["token_ids"] for answer in first]


@pytest.mark.full
@pytest.mark.parametrize("lost", [0, 1])
def test_losing_a_process_ends_the_other_within_a_minute(lost, launch):
    processes = launch("hi", "--drafter", "none", "--ignore-eos", "--samples", "500", "--batch-size", "1")
    processes[0].stdout.read(200)
    processes[lost].kill()
    processes[1 - lost].communicate(timeout=60)
    assert processes[1 - lost].returncode != 0


def test_a_fault_that_the_leader_finds_ends_both(launch):
    for process in launch("--prompts", "absent.txt"):
        errors = process.communicate(timeout=120)[1]
        assert (process.returncode, "cannot read absent.txt" in errors) == (2, True)


_NEIGHBOURS = """if True:
    import sys, jax
    from tts_jax.system import hosts
    from tts_jax.cli import cluster
    from tts_jax.cli.run_file import CommandOptions

    command = CommandOptions(coordinator=sys.argv[1], processes=2, process_id=sys.argv[2])
    with cluster.joined(command) as leads:
        # The leader is past all of its announcements before the other asks for one.
        heard = [hosts.announced(n) for n in (1, 2)] if leads else None
        hosts.agreed(None)
        heard = heard or [hosts.announced(None) for _ in range(2)]
        print("found", jax.config.values["jax_cuda_visible_devices"], *heard)
"""


@pytest.mark.parametrize(
    ("visible", "taken"),
    [
        (["4,5,6,7"] * 2, ["0,1", "2,3"]),
        pytest.param(["0,1", "2,3"], ["all"] * 2, marks=pytest.mark.full),
    ],
)
def test_processes_divide_a_host_s_gpus_and_a_plan_waits_for_nobody(visible, taken):
    address = free_address()
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", _NEIGHBOURS, address, str(number)],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": gpus, "JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for number, gpus in enumerate(visible)
    ]
    try:
        found = [process.communicate(timeout=120)[0].partition("found ")[2].split() for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert found == [[gpus, "1", "2"] for gpus in taken]
