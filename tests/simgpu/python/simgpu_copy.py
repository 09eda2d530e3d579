"""Makes `Tensor.copy_` within a simulated GPU work for any strides and dtypes."""

import ctypes

import torch

_driver = ctypes.CDLL("libcuda.so.1")
_original_copy = torch.Tensor.copy_


def copy_same_dtype(destination, source):
    element_size = destination.element_size()
    dimensions = zip(destination.shape, destination.stride(), source.stride(), strict=True)
    fields = [
        x
        for extent, destination_stride, source_stride in dimensions
        for x in (extent, destination_stride * element_size, source_stride * element_size)
    ]
    with torch.cuda.device(destination.device):
        error = _driver.simgpuCopyStrided(
            ctypes.c_void_p(destination.data_ptr()),
            ctypes.c_void_p(source.data_ptr()),
            (ctypes.c_size_t * len(fields))(*fields),
            ctypes.c_size_t(destination.ndim),
            ctypes.c_size_t(element_size),
            ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
        )
    assert error == 0, f"simgpuCopyStrided returned {error}"


def copy_tensor(destination, source, non_blocking=False):
    result = _original_copy(destination, source, non_blocking)
    is_plain = {type(destination), type(source)} <= {torch.Tensor, torch.nn.Parameter}
    if not (is_plain and source.is_cuda and source.device == destination.device and source.numel()):
        return result
    source = source.detach().expand_as(destination)
    if source.dtype != destination.dtype:
        contiguous = torch.empty(source.shape, dtype=source.dtype, device=source.device)
        copy_same_dtype(contiguous, source)
        source = contiguous.cpu().to(destination.dtype).to(destination.device)
    copy_same_dtype(destination, source)
    return result


def install_patch():
    torch.Tensor.copy_ = copy_tensor
