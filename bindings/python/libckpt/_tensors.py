"""Registration of tensors with the core, as addresses, shapes and strides."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from libckpt import _core
from libckpt._errors import InvalidError, VersionError
from libckpt._layouts import Layout, LocalShard, get_dtensor_layout, is_dtensor

HOST, META = -1, -2

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def parse_dtype(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise VersionError(
            f"the checkpoint uses the dtype {name!r}, which PyTorch {torch.__version__} lacks. "
            "Upgrade PyTorch."
        )
    return _DTYPES[name]


def get_dtype_name(dtype: torch.dtype) -> str:
    return _DTYPE_NAMES[dtype]


def get_device_index(tensor: torch.Tensor) -> int:
    if tensor.is_cpu:
        return HOST
    if tensor.is_cuda:
        return tensor.get_device()
    if tensor.is_meta:
        return META
    raise InvalidError(f"it is on {tensor.device}. Move it to the CPU or to a CUDA device.")


@cache
def get_device(index: int) -> torch.device:
    return torch.device({HOST: "cpu", META: "meta"}.get(index) or f"cuda:{index}")


def is_dense(tensor: torch.Tensor) -> bool:
    """Returns whether `tensor` is strided, and not quantized, nested or a dispatch subclass."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def is_writable(tensor: torch.Tensor) -> bool:
    """Returns false for a view such as `expand` or `conj`, whose memory differs from its values."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.is_contiguous() or not _core.elements_overlap(tensor.shape, tensor.stride(), 1)


def get_local_memory(tensor: Any) -> Any:
    """Returns the tensor with this rank's elements of a DTensor, or any other tensor itself."""
    if not is_dtensor(tensor):
        return tensor
    local = tensor._local_tensor
    local = local.wait() if hasattr(local, "wait") else local  # A pending collective.
    key = find_primary_key(local)
    return local if key is None else getattr(local, key)


def find_primary_key(tensor: Any) -> str | None:
    """Returns the attribute name of the inner tensor, if a subclass only wraps that tensor.

    The inner tensor has the subclass's shape and dtype, any others are scalars, and the flattening
    context holds no number that could scale the values.
    """
    if type(tensor) in _PLAIN_TYPES or not hasattr(tensor, "__tensor_flatten__"):
        return None
    keys, context = tensor.__tensor_flatten__()
    keys = [key for key in keys if len(keys) == 1 or getattr(tensor, key).dim()]
    if len(keys) != 1 or any(isinstance(leaf, float) for leaf in tree_leaves(context)):
        return None
    inner = getattr(tensor, keys[0])
    is_primary = is_dense(inner) and (inner.shape, inner.dtype) == (tensor.shape, tensor.dtype)
    return keys[0] if is_primary else None


def get_storage_address(tensor: Any) -> int:
    """Returns an address shared by all views of one allocation, or 0 without dense memory."""
    local = get_local_memory(tensor)
    return 0 if is_lazy(local) or not is_dense(local) else local.untyped_storage().data_ptr()


def get_identity(tensor: Any) -> tuple[Any, ...]:
    """Returns a key that is equal for tied tensors. It is valid while `tensor` is alive."""
    if type(tensor) not in _PLAIN_TYPES:
        if is_dtensor(tensor):
            return _get_shard_identity(tensor), tensor.placements, tensor.shape
        if is_lazy(tensor):
            return (id(tensor),)
    if not is_dense(tensor) or not (address := tensor.data_ptr()) or not tensor.numel():
        return (id(tensor),)
    memory = address, tensor.shape, tensor.stride(), tensor.dtype
    return (*memory, _get_sign_flips(tensor)) if tensor.is_conj() or tensor.is_neg() else memory


def _get_shard_identity(tensor: Any) -> tuple[Any, ...]:
    local = get_local_memory(tensor)
    if is_dense(local) and not local.numel():
        # An empty shard has no address, but FSDP2's has a storage of its own, which holds padding.
        storage = local.untyped_storage()
        if 0 < storage.nbytes() <= tensor.numel() * local.element_size():
            return storage._cdata, local.storage_offset(), local.dtype
    return get_identity(local)


def _get_sign_flips(tensor: torch.Tensor) -> int:
    """Returns a mask of the element bytes whose sign bit a lazy conjugate or negation inverts."""
    size = tensor.dtype.itemsize
    last = 1 << size - 1
    real = 1 << size // 2 - 1 if tensor.is_complex() else 0
    return (last if tensor.is_conj() else 0) ^ (last | real if tensor.is_neg() else 0)


def has_direct_memory(tensor: torch.Tensor) -> bool:
    """Returns false for a lazy parameter, or a subclass that wraps other tensors."""
    return type(tensor) in _PLAIN_TYPES or (not is_lazy(tensor) and is_dense(tensor))


def _register_gpu(gpus: list[int], gpu: int) -> int:
    """Appends `gpu` to `gpus`, and returns the caller's current stream on it."""
    gpus.append(gpu)
    return torch.cuda.current_stream(gpu).cuda_stream


Layouts = dict[Hashable, tuple[torch.Tensor, Layout]]


class TensorTable:
    """Registers tensors with the core, and keeps their memory alive. Tied tensors share an id."""

    def __init__(self, *, is_target: bool, layouts: Layouts | None = None) -> None:
        self.core = _core.State()
        self.tensors: list[Any] = []
        self.placeholders: set[int] = set()
        self.gpus: list[int] = []
        self.layouts = layouts or {}
        self.has_late_layout = False
        """Whether a tensor may have been registered as unsharded before its layout was declared."""
        self._is_target = is_target
        self._ids: dict[Hashable, int] = {}
        self._shards: dict[int, Sequence[LocalShard]] = {}
        self.contiguous = _core.ContiguousTensors(
            self.core, torch.Tensor, self.tensors, partial(_register_gpu, self.gpus)
        )
        """The fast path for contiguous tensors. It is disabled once a layout is declared."""
        if self.layouts:
            self.contiguous.disable()

    def declare_layout(self, tensor: torch.Tensor, layout: Layout | None) -> None:
        """Declares that a non-DTensor `tensor` is a shard with `layout`."""
        if layout is not None:
            key = get_identity(tensor)
            may_be_registered = key in self._ids or self.contiguous.has_added()
            self.has_late_layout |= may_be_registered and key not in self.layouts
            self.contiguous.disable()
            self.layouts[key] = tensor, layout

    def get_layout(self, tensor: torch.Tensor) -> Layout | None:
        """Returns the layout that was declared for `tensor`, if any."""
        return self.layouts.get(get_identity(tensor), (None, None))[1] if self.layouts else None

    def add(self, tensor: torch.Tensor) -> int:
        if has_direct_memory(tensor) and (index := self.contiguous.add(tensor)) is not None:
            return index
        key = get_identity(tensor)
        if key not in self._ids:
            self._ids[key] = self._add_new(tensor)
        return self._ids[key]

    def get_shards(self, index: int) -> Sequence[LocalShard]:
        """Returns the local shards of the registered tensor `index`."""
        return self._shards[index] if index in self._shards else [((), self.tensors[index])]

    def get_memory(self, indices: Iterable[int]) -> list[torch.Tensor]:
        """Returns the tensors of the local shards of all of `indices`."""
        if not self._shards:
            return [self.tensors[index] for index in indices]
        return [shard for index in indices for _, shard in self.get_shards(index)]

    def _add_new(self, tensor: Any) -> int:
        local, layout, distributed = tensor, self.get_layout(tensor), is_dtensor(tensor)
        if distributed:
            local, layout = get_local_memory(tensor), get_dtensor_layout(tensor)
            if not is_dense(local) and not hasattr(local, "__tensor_flatten__"):
                raise InvalidError(
                    f"its local tensor is a {type(local).__name__}, which has no "
                    "__tensor_flatten__. Convert it to a dense tensor first."
                )
        if is_lazy(local) or local.is_meta or not is_dense(local):
            return self.add_placeholder(tensor)
        if self._is_target and not is_writable(local):
            if layout is not None:
                raise InvalidError("it is a shard whose elements share memory. Clone it first.")
            return self.add_placeholder(tensor)
        if local.data_ptr() == 0 and local.numel() > 0:
            raise InvalidError("its memory has been freed. Gather or allocate it first.")
        if local.is_neg() and not (local.is_floating_point() or local.is_complex()):
            local = local.resolve_neg()
        if layout is None:
            index = self.add_shards(tensor, local.shape, [((), local)], sharded=False)
        else:
            index = self.add_shards(
                tensor, layout.shape, layout.split(local.detach()), sharded=True
            )
        if distributed if layout is None else layout.replicated:
            self.core.mark_replicated(index)
        if local.is_conj() or local.is_neg():
            self.core.set_sign_flips(index, _get_sign_flips(local))
        return index

    def add_placeholder(self, tensor: torch.Tensor) -> int:
        """Registers a tensor that is not written, but gives the device for its replacement."""
        shape = () if is_lazy(tensor) or tensor.is_nested else tensor.shape
        index = self.add_shards(tensor, shape, [], sharded=False)
        self.core.mark_replaced(index)
        self.placeholders.add(index)
        return index

    def add_shards(
        self,
        tensor: torch.Tensor,
        shape: Sequence[int],
        shards: Sequence[LocalShard],
        *,
        sharded: bool,
    ) -> int:
        views = [
            (shard.data_ptr(), offset, shard.shape, shard.stride()) for offset, shard in shards
        ]
        device, dtype = get_device_index(tensor), tensor.dtype
        if device >= 0 and device not in self.gpus:
            self.core.set_stream(device, _register_gpu(self.gpus, device))
        index = self.core.add_tensor(
            _DTYPE_NAMES[dtype], dtype.itemsize, shape, device, views, sharded
        )
        self.tensors.append(tensor)
        self._shards[index] = shards
        return index

    def add_array(self, array: np.ndarray[Any, Any]) -> int:
        """Registers an array whose dtype torch also has."""
        if (index := self._ids.get(id(array))) is not None:
            return index
        memory = array
        if any(stride < 0 or stride % array.itemsize for stride in array.strides):
            memory = array.copy()
        strides = [stride // array.itemsize for stride in memory.strides]
        view = (memory.ctypes.data, (), array.shape, strides)
        index = self.core.add_tensor(
            array.dtype.name, array.itemsize, array.shape, HOST, [view], False
        )
        self.core.set_role(index, _core.Role.HOST_KEPT)
        self.tensors.append((array, memory))
        self._shards[index] = []
        self._ids[id(array)] = index
        return index
