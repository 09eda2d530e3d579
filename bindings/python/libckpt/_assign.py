"""Assignment of saved tensors to target tensors that the core does not fill directly."""

from typing import Any

import torch

from libckpt import _core
from libckpt._errors import MismatchError
from libckpt._tensors import get_dtype_name, is_dense, is_writable


def can_copy(target: Any, saved: Any) -> bool:
    """Returns whether both are dense tensors of one shape and dtype, and `target` is writable."""
    return (
        all(isinstance(t, torch.Tensor) and is_dense(t) and not t.is_meta for t in (target, saved))
        and (target.shape, target.dtype) == (saved.shape, saved.dtype)
        and is_writable(target)
    )


def are_equal(first: Any, second: Any) -> bool:
    """Compares tensors by their bits on the host, and other values with `==`."""
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        try:
            return type(first) is type(second) and bool(first == second)
        except (RuntimeError, ValueError):  # Containers of tensors or arrays.
            return False
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not (is_dense(first) and is_dense(second)):
        return torch.equal(first, second)
    bits = [torch.empty(t.numel(), dtype=t.dtype, device="cpu") for t in (first, second)]
    for flat, tensor in zip(bits, (first, second), strict=True):
        flat.view(tensor.shape).copy_(tensor.detach())
    return torch.equal(bits[0].view(torch.uint8), bits[1].view(torch.uint8))


def compute_checksum(tensor: torch.Tensor) -> int:
    """Returns a position-weighted sum of the words of a dense `tensor`, computed on its device."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    words = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
    if words.numel() % 4 == 0 and words.storage_offset() % 4 == 0:
        words = words.view(torch.int32)
    chunk_size = min(words.numel(), 1 << 20) or 1
    weights = torch.arange(1, chunk_size + 1, device=words.device)
    sums = [(chunk * weights[: len(chunk)]).sum() for chunk in words.split(chunk_size)]
    return hash(tuple(torch.stack(sums).tolist()))


def narrow_expanded(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Keeps one index of each dimension whose entry in `strides` is 0."""
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in strides)]


def assign_unwritable(target: torch.Tensor, saved: torch.Tensor) -> None:
    """Assigns to an expanded or lazily negated `target`, reallocating it only if necessary."""
    memory, values = (narrow_expanded(t, target.stride()) for t in (target.detach(), saved))
    is_overlapping = _core.elements_overlap(memory.shape, memory.stride(), 1)
    if not is_overlapping and are_equal(values.expand(saved.shape), saved):
        memory.copy_(values)
    elif not are_equal(target, saved):
        target.data = saved.detach().to(target.device, target.dtype)


def check_assignable(target: Any, saved: Any, name: str, allow_cast: bool) -> None:
    """Applies the core's rules for shapes and dtypes to a tensor that hooks may have changed."""
    if not isinstance(saved, torch.Tensor):
        raise MismatchError(f'"{name}" is a tensor, but what was saved under that name is not.')
    if torch.nn.parameter.is_lazy(target) or target.is_nested or saved.is_nested:
        return
    if saved.shape != target.shape and (target.shape, saved.shape) != ((), (1,)):
        raise MismatchError(
            f'"{name}" was saved with shape {list(saved.shape)}, but the target has shape '
            f'{list(target.shape)}. To skip it, pass exclude=["{name}"].'
        )
    if saved.dtype == target.dtype:
        return
    dtype = get_dtype_name(target.dtype)
    if not allow_cast:
        raise MismatchError(
            f'"{name}" was saved as {get_dtype_name(saved.dtype)}, but the target is {dtype}. To '
            "convert, pass cast=True."
        )
    values = getattr(saved, "_local_tensor", saved).detach()
    if is_dense(values) and values.numel():
        for extreme in _find_extremes(values):
            _core.check_cast_value(extreme, dtype, name)


def _find_extremes(tensor: torch.Tensor) -> set[float]:
    """Returns the minimum and maximum finite value of each chunk, and the non-finite values."""
    extremes: set[float] = set()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    for chunk in tensor.reshape(-1).split(1 << 22):
        values = chunk.cpu().double()
        is_finite = values.isfinite()
        extremes.update(map(float, values.where(is_finite, 1).aminmax()))
        special = values[~is_finite]
        extremes.update(special[special.isinf()].unique().tolist())
        extremes.update(special[special.isnan()][:1].tolist())
    return extremes
