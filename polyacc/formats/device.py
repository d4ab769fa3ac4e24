"""The description of a device."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..abi.chip import TYPICAL, Chip
from ..files import Malformed, shortened
from .common import VERSIONS, check_version, wrong_kind

_FORMAT = "polyacc device"
_RANGES = {"multiprocessors": (1, 1 << 12), "shared_bytes": (48 << 10, 1 << 20)}


@dataclass(frozen=True)
class Device:
    name: str
    chip: Chip

    @staticmethod
    def typical(architecture: str) -> Device:
        """Raises `Malformed`."""
        number = _architecture(architecture)
        if number not in TYPICAL:
            known = ", ".join(f"sm_{each}" for each in TYPICAL)
            raise Malformed(f"no card of sm_{number} is on record. Take one of {known}, and edit its description")
        card = TYPICAL[number]
        return Device(f"like the {card.name}", Chip(number, card.multiprocessors, card.shared_kibibytes << 10))

    @property
    def fields(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "architecture": f"sm_{self.chip.architecture}",
            "multiprocessors": self.chip.multiprocessors,
            "shared_bytes": self.chip.shared_bytes,
        }

    @staticmethod
    def of(fields: Mapping[str, Any]) -> Device:
        known = ("name", "architecture", *_RANGES)
        for key in fields.keys() - known:
            raise Malformed(f"a device has no `{shortened(key)}`. It has {', '.join(known)}")
        for key in known[1:]:
            if key not in fields:
                raise Malformed(f"the device's `{key}` is missing")
        for key, (least, most) in _RANGES.items():
            if type(fields[key]) is not int or not least <= fields[key] <= most:
                given = shortened(repr(fields[key]))
                raise Malformed(f"`{key}` is {given}, and has to be a whole number from {least} to {most}")
        chip = Chip(_architecture(fields["architecture"]), fields["multiprocessors"], fields["shared_bytes"])
        return Device(shortened(fields.get("name", ""), 200), chip)


def _architecture(given: object) -> int:
    found = re.fullmatch(r"(?:sm_?|compute_)?([0-9]{1,2})\.?([0-9])a?", str(given).strip().lower())
    if not found:
        raise Malformed(f"the architecture is {shortened(repr(given))}, and has to be of the form sm_80")
    if (number := int(found[1] + found[2])) < min(TYPICAL):
        raise Malformed(f"sm_{number} is too old: polyacc needs sm_{min(TYPICAL)}")
    return number


def device_text(device: Device) -> str:
    return json.dumps({"format": _FORMAT, "version": VERSIONS["device"], **device.fields}, indent=2) + "\n"


def parse_device(text: str) -> Device:
    if not text.lstrip().startswith("{"):
        raise wrong_kind(text[:400].lstrip().encode(), "device")
    try:
        fields = json.loads(text, object_pairs_hook=_unrepeated)
    except ValueError as error:
        cause = getattr(error, "msg", "a number is too long")
        raise Malformed(f"the file is truncated, or is not JSON: {cause}", getattr(error, "lineno", 0)) from None
    if fields.pop("format", None) != _FORMAT:
        raise wrong_kind(b"{", "device")
    check_version("device", fields.pop("version", None))
    return Device.of(fields)


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise Malformed(f"`{shortened(key)}` appears twice")
        fields[key] = value
    return fields
