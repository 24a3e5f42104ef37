"""`tts-jax plan`."""

import json
from collections.abc import Mapping
from typing import Any

from tts_jax.cli.run_file import resolve
from tts_jax.cli.terminal import Terminal
from tts_jax.errors import gibibytes, validated
from tts_jax.options import DEFAULT_MAX_TOKENS, EngineOptions, PlanOptions

# Nominal bytes a second, by a part of the device's name. A CPU's is a guess.
_BANDWIDTHS = {
    "H100": 3.35e12,
    "H200": 4.8e12,
    "A100": 2.04e12,
    "v5 lite": 0.82e12,
    "v6": 1.64e12,
    "cpu": 50e9,
}


def run(flags: Mapping[str, Any]) -> None:
    own = validated(PlanOptions, {key: flags[key] for key in flags.keys() & PlanOptions.model_fields.keys()})
    options = resolve({key: value for key, value in flags.items() if key not in PlanOptions.model_fields})
    report = _report(options.engine, own)
    Terminal().end(json.dumps(report) if options.command.prints_json else _as_text(report))


def _report(options: EngineOptions, own: PlanOptions) -> dict[str, Any]:
    """Given a device's memory, it plans for accelerators; otherwise for the devices at hand."""
    import jax

    from tts_jax.loading import hardware, meshes
    from tts_jax.loading.footprint import Budget
    from tts_jax.loading.pair import Pair

    imagined = own.device_memory is not None
    pair = Pair(options, {}, on_cpu=not imagined and hardware.on_cpu(), fetches=False)
    model = pair.target.model
    if imagined or options.mesh:
        shape = meshes.choose(model.config, options.mesh.size if options.mesh else 1, options.mesh)
        budget = Budget(pair, shape, own.device_memory or hardware.memory_bytes(shape.size))
    else:
        budget = Budget.at_hand(pair, None)
    rows, tokens = (
        options.batch_size or 1,
        own.context or min(model.config.context_length, DEFAULT_MAX_TOKENS),
    )
    kind = "H100" if imagined else jax.devices()[0].device_kind
    bandwidth = own.bandwidth or next((x for name, x in _BANDWIDTHS.items() if name in kind), None)
    footprint, fits, read = (
        budget.footprint(rows, tokens),
        budget.fits(rows, tokens),
        budget.bytes_per_token(tokens),
    )
    return {
        "model": pair.target.name,
        "drafter": pair.drafter_name,
        "parameters": model.parameter_count,
        "mesh": str(budget.shape),
        "devices": budget.shape.size,
        "batch_size": rows,
        "context": tokens,
        "bytes_per_device": footprint.total,
        "parts": footprint._asdict(),
        "device_memory": budget.memory,
        "fits": fits,
        "would_fit": [] if fits else budget.remedies(rows, tokens),
        "bytes_read_per_token": read,
        "bandwidth": bandwidth,
        "plain_tokens_per_second": bandwidth and bandwidth / read,
    }


def _as_text(report: Mapping[str, Any]) -> str:
    sizes = {**report["parts"], "total": report["bytes_per_device"], "available": report["device_memory"]}
    lines = [
        f"{report['model']}, {report['parameters']:,} parameters, drafter {report['drafter']}",
        f"On each device of {report['mesh']}, for {report['batch_size']} × {report['context']} tokens:",
        *(f"  {name:<12}{gibibytes(size):>12}" for name, size in sizes.items()),
        "It fits." if report["fits"] else f"It does not fit. What would: {'; '.join(report['would_fit'])}.",
        f"A plain token of one row reads {gibibytes(report['bytes_read_per_token'])} on each device.",
    ]
    if speed := report["plain_tokens_per_second"]:
        lines.append(
            f"At {report['bandwidth'] / 1e9:.0f} GB/s, that allows {speed:.1f} tokens/s before speculation."
        )
    return "\n".join(lines)
