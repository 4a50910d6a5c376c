"""The options of one `quantize_` call, and the layers that its patterns name."""

import fnmatch
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opsmith._number_formats import SIGNED_BYTE_FORMATS
from opsmith._weights.layout import Activations, Scheme
from opsmith.formats import Block

Override = str | Mapping[str, Any] | None
"""A format, the options `weights`, `activations`, `group_size` and `offsets`, or None for float."""

_OPTIONS = ("weights", "activations", "group_size", "offsets")


@dataclass
class Request:
    """None leaves `group_size` or `offsets` to the library."""

    weights: str
    activations: Activations = None
    group_size: int | Block | None = None
    offsets: bool | None = None
    skip: Any = ()
    overrides: Any = field(default_factory=dict)
    calibrated: bool = False

    def __post_init__(self) -> None:
        several = isinstance(self.skip, Iterable | None) and not isinstance(self.skip, str)
        self.skip = list(self.skip or ()) if several else [self.skip]
        self.group_size = _block(self.group_size)
        if not isinstance(self.overrides, Mapping | None):
            raise TypeError(f"overrides must map names to formats, got {self.overrides!r}")
        self.overrides = {
            pattern: _options(pattern, given) for pattern, given in (self.overrides or {}).items()
        }
        for name in (*self.skip, *self.overrides):
            if not isinstance(name, str):
                raise TypeError(f"skip and overrides take the names of layers, got {name!r}")
        if self.calibrated:
            if (
                self.weights not in SIGNED_BYTE_FORMATS
                or self.group_size is not None
                or self.offsets
            ):
                raise ValueError(
                    "calibration needs 'int8' or 'int7' weights, with no group_size or offsets"
                )
            self.activations = "int8"
        Scheme(self.weights, self.activations, self.group_size, bool(self.offsets)).layout((1, 1))

    def options(self) -> dict[str, Any]:
        """Those that an override can change."""
        return {name: getattr(self, name) for name in _OPTIONS}

    def text(self, override: Mapping[str, Any] | None) -> str:
        """What a checkpoint records, to tell later whether the same call made a weight."""
        options = self.options() | dict(override or {})
        given = [f"{name}={value}" for name, value in options.items() if value is not None]
        return " ".join(given + ["calibrated"] * self.calibrated)


def _block(size: Any) -> Any:
    """JSON has no tuples."""
    return tuple(size) if isinstance(size, list) else size


def _options(pattern: str, given: Override) -> dict[str, Any] | None:
    if given is None or isinstance(given, str):
        return None if given is None else {"weights": given}
    if not isinstance(given, Mapping) or not given or set(given) - set(_OPTIONS):
        raise ValueError(
            f"overrides[{pattern!r}] must be a format, None, or a dictionary with some of "
            f"{list(_OPTIONS)}, got {given!r}"
        )
    return {name: _block(value) for name, value in given.items()}


def matches(option: str, patterns: Iterable[str], weights: Collection[str]) -> dict[str, str]:
    """The pattern that names each weight, of those that one does. A pattern names a weight or its
    layer, or failing that a module further up. An exact name wins, and otherwise the last pattern.
    """
    found: dict[str, str] = {}
    for pattern in sorted(patterns, key=lambda pattern: not set(pattern) & set("*?[")):
        for depth in (2, None):
            named = [name for name in weights if fnmatch.filter(_names_of(name)[:depth], pattern)]
            if named:
                break
        else:
            below = any(fnmatch.filter(_names_of(name), f"*.{pattern}") for name in weights)
            raise ValueError(
                f"{option} has {pattern!r}, which names no linear layer, convolution or matrix"
                + (f"; '*.{pattern}' would name those inside blocks" if below else "")
            )
        found |= dict.fromkeys(named, pattern)
    return found


def _names_of(weight: str) -> list[str]:
    """Its own, then its layer's, and so on up."""
    parts = weight.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
