"""The `device` parameter: None, one device, or a list of them."""

from __future__ import annotations

from typing import TypeAlias

from sklearn.base import BaseEstimator

from skens._utils._checks import check_device, device_if_present
from skens._utils._typing import Device

Devices: TypeAlias = Device | list[Device] | tuple[Device, ...] | None


def listed_devices(device: Devices) -> list[Device]:
    """The devices that the parameter names."""
    if isinstance(device, list | tuple):
        return list(device)
    return [] if device is None else [device]


def available_device(device: Devices) -> Devices:
    """`device`, or None if a stored ensemble was loaded on a machine that lacks it."""
    devices = [device_if_present(each) for each in listed_devices(device)]
    return device if devices and None not in devices else None


def check_devices(device: Devices) -> None:
    """Require None, or devices that this machine has."""
    devices = listed_devices(device)
    if device is not None and (not devices or any(each is None for each in devices)):
        raise ValueError(
            f"device={device!r} is not valid. Give a device, a list such as ['cuda:0', 'cuda:1'], "
            "or None for the net's own."
        )
    for each in devices:
        check_device(each)


def check_one_device(ensemble: BaseEstimator, cause: str) -> None:
    """Refuse a list of devices where, for this `cause`, all but one would stand idle."""
    if len(devices := listed_devices(ensemble.device)) > 1:
        raise ValueError(
            f"device={ensemble.device!r} would spread the members over {len(devices)} devices, "
            f"but {type(ensemble).__name__} {cause}. Set device={devices[0]!r}."
        )
