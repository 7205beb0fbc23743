"""Exports suit runtimes without float64, C++ compilers, and compilers with a short double."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import ROOT

import trimtab
from trimtab.export import export
from trimtab.nets.hybrid import Choose
from trimtab.nets.layers import Activation, Dense, Standardize, init_layers
from trimtab.nets.vision import Vision
from trimtab.policy.loaded import Policy
from trimtab.policy.stages import Correction, Filters, LastAction, RateLimit, with_stages
from trimtab.spaces.actions import Bounds
from trimtab.spaces.interface import Interface
from trimtab.spaces.mixed import Mixed, Part
from trimtab.spaces.observations import Field

VALVE = Bounds((0.0,), (10.0,), (1,), "float32")
NARROW = Bounds((1800.1,), (1800.2,), (1,), "float32")
PLAIN = Interface((Field((), (2,)),), VALVE)
WHOLE = [LastAction(), RateLimit((1.5,)), Correction(True), Filters(True)]


def mixed(first):
    gear = Part(("gear",), Bounds((first,), (first + 2,), (), "int64"), True)
    return replace(PLAIN, bounds=Mixed((gear, Part(("valve",), VALVE, False))))


INTERFACES = {
    "plain": PLAIN,
    "residual": with_stages(PLAIN, WHOLE),
    "narrow": with_stages(replace(PLAIN, bounds=NARROW), [LastAction(), Correction(True)]),
    "mixed": mixed(-1.0),
    "far choices": mixed(2.0**30 + 1),
    "far reading": replace(PLAIN, fields=(Field((), (2,), origin=(1.7e9, 0.0)),)),
    "float64 action": replace(PLAIN, bounds=replace(VALVE, dtype="float64")),
    "float16 action": replace(PLAIN, bounds=replace(VALVE, dtype="float16")),
    "whole action": replace(PLAIN, bounds=replace(VALVE, dtype="int32")),
    "choices alone": replace(PLAIN, bounds=Mixed(mixed(1.0).bounds.parts[:1])),
    "numbers alone": replace(PLAIN, bounds=Mixed(mixed(1.0).bounds.parts[1:])),
    "gear and identity": replace(
        PLAIN, fields=(Field((), (), (3,), (-1,)), Field((), (), (2,), (0,), constant=1)), stack=2
    ),
}
STORED = ["sac", "wolpertinger", "table"]


def policy_for(name):
    if name in STORED:
        shutil.unpack_archive(ROOT / "tests" / "formats" / "runs-2.zip")
        return trimtab.load_policy(name)
    return by_hand(INTERFACES[name])


def by_hand(interface, **about):
    """Return a policy with random weights, as if trained on readings from -1 to 1."""
    layout, numbers = interface.layout, interface.layout.numbers * interface.stack
    last = Activation("tanh")
    if interface.choices:
        last = Choose(interface.bounds.numbers, interface.choices, True)
    layers = [Standardize("observation", 10), Dense("in", 8), Activation("elu")]
    layers += [Dense("out", last.inputs if interface.choices else 1), last]
    if layout.pictures:
        layers.insert(0, Vision("eye", layout.stack, layout.numbers, layout.pictures, 2, (2, 1), 3))
    weights = init_layers(layers, np.random.default_rng(0), interface.observation_size)
    ones = np.ones(numbers, np.float32)
    weights |= Standardize("observation", 10).weights(0.1 * ones, 2 * ones)
    for low, high in ("low", "high"), ("min", "max"):
        weights |= {f"observation.{low}": -ones, f"observation.{high}": ones}
    return Policy(interface, layers, weights, {"algorithm": "td3", "step": 1} | about)


@pytest.mark.parametrize("name", [*INTERFACES, *STORED])
def test_onnx_has_float64_only_where_it_is_needed(name):
    export(policy_for(name), Path("p.onnx"), overwrite=False)  # Which compares it with the policy.
    graph = onnx.shape_inference.infer_shapes(onnx.load("p.onnx")).graph
    types = [each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.output)]
    types += [each.data_type for each in graph.initializer]
    is_needed = name in ("far choices", "far reading", "float64 action")
    assert (onnx.TensorProto.DOUBLE in types) == is_needed


@pytest.mark.parametrize("name", [*INTERFACES, "wolpertinger", "table"])
def test_the_c_is_cpp_too(name):
    export(policy_for(name), Path("p.c"), overwrite=False)
    strict = "g++ -x c++ -std=c++11 -Wall -Wextra -pedantic -Werror -c p.c"
    subprocess.run(strict.split(), check=True)
    assert " T p_act\n" in subprocess.check_output(["nm", "p.o"], text=True)


@pytest.mark.parametrize("name", ["plain", "mixed", "narrow", "far choices", "far reading"])
def test_the_c_refuses_a_short_double_if_it_needs_a_long_one(name):
    export(policy_for(name), Path("p.c"), overwrite=False)
    as_on_avr = ["gcc", "-U__DBL_MANT_DIG__", "-D__DBL_MANT_DIG__=24", "-fsyntax-only", "p.c"]
    errors = subprocess.run(as_on_avr, capture_output=True, text=True).stderr
    assert ("a double of 64 bits" in errors) == (name not in ("plain", "mixed"))
