"""`load`, and the parsing of `device_map`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from libckpt import _core
from libckpt._decode import allocate_and_read, build_value
from libckpt._errors import InvalidError
from libckpt._name_options import Globs, make_name_filter, parse_names
from libckpt._pickles import AllowList
from libckpt._session import PathLike, validate_path

Device = str | int | torch.device
DeviceMap = Device | Mapping[Any, Device] | None


def _format_device(device: object) -> str:
    if not isinstance(device, Device):
        raise InvalidError(
            f"device_map holds a {type(device).__name__}. Pass a device, or a dict from saved "
            "devices or name globs to devices."
        )
    return f"cuda:{device}" if isinstance(device, int) else str(device)


def parse_device_map(device_map: DeviceMap) -> list[tuple[str, str]]:
    if device_map is None:
        return []
    rules = device_map.items() if isinstance(device_map, Mapping) else [("*", device_map)]
    return [(_format_device(selector), _format_device(target)) for selector, target in rules]


def load(
    path: PathLike,
    device_map: DeviceMap = None,
    *,
    select: str | None = None,
    include: Globs | None = None,
    exclude: Globs = (),
    allow: Iterable[Any] = (),
) -> Any:
    """Reads a checkpoint into new tensors. This is not a collective call.

    Modules, optimizers and other stateful objects are returned as their state dicts, and a value
    that differed between ranks as a `ByRank`.

    Args:
        path: The checkpoint, in any format that libckpt reads.
        device_map: One target, or a dict from selectors to targets in which the first match wins.
            A selector is a saved device ("cuda:0", "cuda:*", "cpu") or a name glob. A target is
            "cpu", "cuda:N", "local", "saved" or "meta". Unmatched tensors go to the CPU.
            Optimizer state follows its parameter; step counters and RNG states stay on the CPU.
        select: The saved subtree, such as "model", to return instead of the root.
        include: Globs of the only names to read. Names are relative to `select`.
        exclude: Globs of names to omit. Excluding a parameter also excludes its optimizer state.
        allow: Classes and functions that pickled objects may use. An object that needs any other
            is returned as an `Opaque`.
    """
    allowed = AllowList(allow)
    name_filter = make_name_filter(include, exclude)
    source = _core.open(validate_path(path))
    if select or include is not None or exclude:
        source = _core.filter_source(source, parse_names("select", select or "")[0], name_filter)
    plan = _core.plan_load(source, parse_device_map(device_map))
    return build_value(
        plan, allocate_and_read(source, plan, source.read), allowed, keep_opaque=True
    )
