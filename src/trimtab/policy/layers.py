"""How layers and a chooser are written into a policy file's header, and read back."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trimtab.core.errors import UsageError
from trimtab.core.protocols import Layer
from trimtab.core.stored import from_json, typed
from trimtab.nets.chooser import Chooser
from trimtab.nets.critic import Wiring
from trimtab.nets.focus import Focus
from trimtab.nets.hybrid import Choose
from trimtab.nets.layers import Activation, Dense, LayerNorm, Residual, Standardize
from trimtab.nets.search import ExactSearch, GridSearch, OwnSearch, Search
from trimtab.nets.vision import Vision
from trimtab.spaces.actions import Choices
from trimtab.spaces.interface import Interface

BODY_LAYERS = Dense, LayerNorm, Activation, Residual
PORTABLE: dict[str, Any] = {
    kind.__name__: kind for kind in (*BODY_LAYERS, Standardize, Vision, Choose, Focus)
}
"""The layers that a policy file can hold."""
MOST_NESTING = 8


def flattened(layers: Sequence[Layer], depth: int = 0) -> Iterator[Layer]:
    """Yield each layer, followed by those inside it."""
    if depth > MOST_NESTING:
        raise ValueError(f"Residual layers nest over {MOST_NESTING} deep")
    for layer in layers:
        yield layer
        if isinstance(layer, Residual):
            yield from flattened(layer.layers, depth + 1)


def require_portable(layers: Sequence[Layer]) -> None:
    for layer in flattened(layers):
        if type(layer) not in PORTABLE.values():
            raise UsageError(
                f"A policy file holds no code, so a policy cannot use {type(layer).__name__}. "
                "Build it from the Dense, LayerNorm, Activation and Residual of trimtab.parts."
            )


def write_layers(layers: Sequence[Any]) -> list[dict[str, Any]]:
    stored = []
    for layer in layers:
        inner = {"layers": write_layers(layer.layers)} if isinstance(layer, Residual) else {}
        stored.append({"type": type(layer).__name__} | (inner or dataclasses.asdict(layer)))
    return stored


def read_layers(stored: list[dict[str, Any]]) -> tuple[Layer, ...]:
    if not isinstance(stored, list):
        raise ValueError("layers should be a list")
    layers = []
    for layer in stored:
        kind, fields = PORTABLE[layer["type"]], {k: v for k, v in layer.items() if k != "type"}
        inner = {"layers": read_layers(fields.pop("layers"))} if kind is Residual else {}
        layers.append(from_json(kind, fields, **inner))
    return tuple(layers)


def write_chooser(chooser: Chooser) -> dict[str, Any]:
    """Describe a chooser for the header. An index is left out, as loaded policies need none."""
    search = chooser.search
    return {
        "critic": {side: write_layers(layers) for side, layers in chooser.critic._asdict().items()},
        "k": search.k,
        "grid": search.counts if isinstance(search, GridSearch) else None,
        "own_candidates": isinstance(search, OwnSearch),
    }


def read_chooser(
    stored: dict[str, Any], interface: Interface, candidates: Callable[..., Any] | None
) -> Chooser:
    search: Search
    k = typed(int, stored["k"])
    if candidates is not None:
        search = OwnSearch(candidates, interface, k)
    elif stored["own_candidates"]:
        raise UsageError(
            "This policy chooses among your own candidates, and a file holds no code. "
            "Pass the function: load_policy(path, candidates=function)"
        )
    elif isinstance(interface.bounds, Choices):
        search = ExactSearch(interface.bounds, k)
    else:
        search = GridSearch(typed(tuple[int, ...], stored["grid"]), k)
    critic = Wiring(*(read_layers(stored["critic"][side]) for side in Wiring._fields))
    return Chooser(critic, search)
