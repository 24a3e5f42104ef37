"""Chooses between an operation's reference and its faster forms when a program is lowered.

A kernel is opaque to autodiff, `vmap`, the partitioner and `jax.export`, so those get `jax.numpy`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from tts_jax.ops import trials
from tts_jax.ops.trials import Form


@dataclasses.dataclass(frozen=True)
class Operation:
    """A function of pytrees of arrays, in several forms that agree.

    Attributes:
        reference: Is differentiated and mapped, and runs where no other form does.
        compiled: Another form in `jax.numpy`, which needs no gradient.
        differentiable: Given whether each array of the arguments has a gradient, chooses a form to
            differentiate in place of the reference.
        composite: Whether the reference is made of other operations, which then give the gradient.
        cpu: Calls a kernel, or returns None for arguments that the kernel does not take.
        cuda: Where to import a `Kernel` for NVIDIA GPUs from. Triton is slow to import, so that waits.
        tpu: The same for TPUs.
    """

    reference: Form
    compiled: Form | None = None
    differentiable: Callable[..., Form] | None = None
    composite: bool = False
    cpu: Form | None = None
    cuda: str | None = None
    tpu: str | None = None

    def __call__(self, *arguments: Any, like: Any) -> Any:
        """`like` has the result's shapes and dtypes, which saves tracing a form that will not run."""
        leaves, structure = jax.tree.flatten(arguments)
        results, result_structure = jax.tree.flatten(like)
        shapes = tuple((x.shape, x.dtype) for x in results)
        return jax.tree.unflatten(
            result_structure, _operation_p.bind(*leaves, operation=self, structure=structure, shapes=shapes)
        )


def _flat(form: Form, structure: Any) -> Callable[..., list[jax.Array]]:
    return lambda *leaves: jax.tree.leaves(form(*structure.unflatten(leaves)))


def _lower(context: Any, *operands: Any, operation: Operation, structure: Any, shapes: Any) -> Any:
    module = context.module_context
    # Inside `shard_map` there is no count of devices, since each works on its own arrays.
    partitioned = getattr(module.axis_context, "num_devices", 1) > 1
    exported, plain = module.lowering_parameters.for_export, operation.compiled or operation.reference
    platform = module.platforms[0] if len(module.platforms) == 1 and not partitioned else ""
    name = {"cuda": operation.cuda, "tpu": operation.tpu}.get(platform)
    # Triton's calls are built by the CUDA plugin, which only a machine with a GPU is sure to have.
    usable = not exported and (platform != "cuda" or _default_platform() == "gpu")
    kernel = trials.kernel_at(name) if name and usable else None

    def form(*arguments: Any) -> Any:
        if kernel:
            return (kernel.form_for(arguments, plain, trials.device_at_hand(platform)) or plain)(*arguments)
        result = operation.cpu(*arguments) if operation.cpu and platform == "cpu" and not exported else None
        return plain(*arguments) if result is None else result

    return mlir.lower_fun(_flat(form, structure), multiple_results=True)(context, *operands)


def _default_platform() -> str:
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return getattr(device, "platform", device)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> tuple[Any, Any]:
    operation, structure = parameters["operation"], parameters["structure"]
    moves = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    moving = [place for place, each in enumerate(moves) if each]
    choose = operation.differentiable
    form = choose(*structure.unflatten(moves)) if choose else operation.reference

    def reference(*moved: jax.Array) -> list[jax.Array]:
        leaves = dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))
        return _flat(form, structure)(*leaves.values())

    moved = [primals[i] for i in moving], [tangents[i] for i in moving]
    if operation.composite:
        return jax.jvp(reference, *moved)
    # Saves the arguments alone. A scan would otherwise stack every layer's dequantised matrices.
    recomputed = jax.checkpoint(reference, prevent_cse=False)
    _, changes = jax.jvp(recomputed, *moved)
    return _operation_p.bind(*primals, **parameters), changes


def _batch(leaves: Sequence[Any], axes: Any, *, operation: Operation, structure: Any, shapes: Any) -> Any:
    return jax.vmap(_flat(operation.reference, structure), tuple(axes))(*leaves), [0] * len(shapes)


_operation_p = core.Primitive("tts_jax_operation")
_operation_p.multiple_results = True
_operation_p.def_impl(jax.jit(_operation_p.bind, static_argnames=("operation", "structure", "shapes")))
_operation_p.def_abstract_eval(lambda *_, shapes, **__: [jax.core.ShapedArray(*each) for each in shapes])
mlir.register_lowering(_operation_p, _lower)
ad.primitive_jvps[_operation_p] = _jvp
batching.primitive_batchers[_operation_p] = _batch
