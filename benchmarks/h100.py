"""Compiles the product's programs for an H100, on a machine with no GPU, and counts what they launch."""

import collections
import contextlib
import importlib.metadata
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import typer
from jax.experimental import topologies

from benchmarks import hlo as counting
from benchmarks import shapes, tables
from benchmarks.tables import Rows
from tts_jax import Weights
from tts_jax.bench import stand_ins
from tts_jax.core.sampling import shortlist_for
from tts_jax.loading.pair import Pair
from tts_jax.models.cache import pages_for
from tts_jax.options import EngineOptions
from tts_jax.planning.plan import Needs, Work
from tts_jax.serving import steps
from tts_jax.serving.device import Device, Dimensions, Form, batch_sizes
from tts_jax.serving.filters import Filters
from tts_jax.serving.programs import Call, Programs
from tts_jax.system.progress import silent
from tts_jax.system.storage import cache_folder

_H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100"
runtime_version { major: 13 } dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
}
"""
_PARTS = ("draft", "score", "judge", "commit", "update")


class Case(NamedTuple):
    """One program. With 0 `nodes` it decodes plainly."""

    function: Any = steps.decode
    nodes: int = 15
    rows: int = 1
    capacity: int = 8192
    filters: bool = True
    target: dict[str, Any] = shapes.QWEN3_8B
    quantize: str | None = None


CASES = {
    "plain": Case(nodes=0),
    "round": Case(),
    "round-63": Case(nodes=63),
    "plain-unfiltered": Case(nodes=0, filters=False),
    "round-unfiltered": Case(filters=False),
    "round-int8": Case(quantize="int8"),
    "batch-32": Case(nodes=3, rows=32),
    "prefill-32k": Case(steps.prefill, capacity=32_768),
    "update": Case(steps.update),
    "moe-plain": Case(nodes=0, target=shapes.QWEN35_35B),
    "moe-round": Case(target=shapes.QWEN35_35B),
    "moe-round-unfiltered": Case(target=shapes.QWEN35_35B, filters=False),
    "moe-round-63": Case(nodes=63, target=shapes.QWEN35_35B),
    "moe-prefill-32k": Case(steps.prefill, capacity=32_768, target=shapes.QWEN35_35B),
}
"""Of Qwen3-8B, or with "moe" of Qwen3.5-35B-A3B. The drafter is DFlash."""

_FAMILY_CASES = {name: Case(nodes=0, target=config) for name, config in shapes.FOR_FAMILIES.items()}


def measure(
    case: Annotated[list[str], typer.Option(help=f"Repeats. One of {', '.join(CASES)}.")] = [],
    family: Annotated[list[str], typer.Option(help="Repeats. A plain step of two of its layers.")] = [],
    plain: Annotated[bool, typer.Option("--plain", help="The same as --case plain.")] = False,
    hlo: Annotated[Path | None, typer.Option(help="Write one case's optimised HLO to this file.")] = None,
    layers: Annotated[
        int | None, typer.Option(min=4, help="Cut the target short, to compile sooner.")
    ] = None,
) -> Rows:
    """Counts from XLA's GPU compiler. They are not speeds. It takes every case, or with --hlo the round."""
    tables.require_known("case", case, CASES)
    tables.require_known("family", family, _FAMILY_CASES)
    cases = CASES | _FAMILY_CASES
    names = [*case, *family, *["plain"] * plain] or (["round"] if hlo else [*CASES])
    if hlo and len(names) > 1:
        raise typer.BadParameter("--hlo takes the program of one case")
    compile_for_h100 = _compiler()
    for name in names:
        target = cases[name].target | ({"num_hidden_layers": layers} if layers else {})
        program = compile_for_h100(_call(cases[name]._replace(target=target)))
        text = program.as_text() or ""
        if hlo:
            hlo.write_text(text)
        yield {
            "case": name,
            **_counts(text),
            "temporary MiB": program.memory_analysis().temp_size_in_bytes >> 20,
        }


def _counts(text: str) -> dict[str, Any]:
    launches = counting.launches(text, resident=r"^weights|\.cache\..*(keys|values)")
    by_part = collections.defaultdict(list)
    for launch in launches:
        by_part[next(iter(re.findall(rf"\b({'|'.join(_PARTS)})\b", launch.scope)), "other")].append(launch)
    totals = counting.totals(launches)
    return {
        "launches": totals["launches"],
        "by part": ", ".join(f"{part} {counting.totals(each)['launches']}" for part, each in by_part.items()),
        "loop iterations": totals["loop"],
        "loops of unknown length": totals["loop of unknown length"],
        "conditionals": totals["conditional"],
        "vocabulary sorts": totals["vocabulary sort"],
        "copies": totals["copy"],
    }


class _Recorder(Programs):
    """Keeps the calls that a device prepares, by function, and compiles none."""

    def __init__(self) -> None:
        super().__init__(silent)
        self.calls: dict[Any, Call] = {}

    @contextlib.contextmanager
    def preparing(self) -> Iterator[Callable[[Call], Any]]:
        def record(call: Call) -> Any:
            self.calls[call.function] = call
            return call.function.eval_shape(*call.arguments, **call.static)

        yield record


def _call(case: Case) -> Call:
    """The call that the product would make on an accelerator."""
    trains = case.function is steps.update
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "model": stand_ins.describe(Path(folder, "target"), case.target),
            "drafter": stand_ins.describe(Path(folder, "drafter"), shapes.dflash_for(case.target))
            if case.nodes
            else "none",
            "adapt": "on" if trains else "off",
            "quantize": case.quantize,
        }
        pair = Pair(EngineOptions.model_validate(options), {}, on_cpu=False, fetches=False)
    weights = Weights(
        pair.target.model.abstract_tensors(pair.dtype, pair.int8_target),
        pair.drafter.model.abstract_tensors(pair.dtype, pair.int8_drafter) if pair.drafter else None,
    )
    menu, recorder, recurrent = (
        pair.menu(case.rows),
        _Recorder(),
        bool(pair.target.model.config.recurrent_layers),
    )
    work = Work(next((shape for shape in menu.shapes if shape.nodes == case.nodes), None), adapted=trains)
    widths = pair.device.prefill_widths(case.capacity, recurrent)
    device = Device(
        pair.decoder,
        Dimensions(batch_sizes(1, case.rows), case.capacity, widths, 8),
        recorder,
        lambda: weights,
    )
    pages, window = case.rows * pages_for(case.capacity), pair.target.model.config.window or 0
    device.resize(pages, min(pages, case.rows * pages_for(window + widths[1])))
    form = Form(case.rows, Filters(shortlist=shortlist_for(20)) if case.filters else Filters(enabled=False))
    device.prepare({form: Needs((work,), (trains,), trains)})
    return recorder.calls[case.function]


def _compiler() -> Callable[[Call], Any]:
    """Installs JAX's CUDA plugin and compilers in the cache folder, once. JAX must not have started yet."""
    version = importlib.metadata.version("jaxlib")
    folder = cache_folder() / f"cuda-compiler-{version}"
    if not folder.exists():
        plugin = [f"jax-cuda13-{part}=={version}" for part in ("pjrt", "plugin")]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder)]
        subprocess.run(
            [*pip, *plugin, "nvidia-cuda-nvcc>=13,<14", "nvidia-nvvm>=13,<14", "jax-triton", "triton"],
            check=True,
        )
    sys.path.append(str(folder))
    # It looked for the plugin when JAX was imported.
    importlib.reload(importlib.import_module("jaxlib.gpu_triton"))
    jax.config.update("jax_platforms", "cpu")
    topology = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology="1x1x1")
    device = jax.sharding.SingleDeviceSharding(topology.devices[0])

    def compile_for_h100(call: Call) -> Any:
        placed = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device), call.arguments
        )
        options = {"xla_gpu_cuda_data_dir": str(folder / "nvidia" / "cu13")}
        traced = call.function.trace(*placed, **call.static)
        # Kernels are chosen only where the default device is a GPU.
        with jax.default_device(topology.devices[0]):
            return traced.lower().compile(options)

    return compile_for_h100


if __name__ == "__main__":
    tables.run(measure)
