"""Checks an ONNX model against test vectors from the trained policy. Needs only ONNX Runtime.

    python NAME_check.py [MODEL]

The vectors are in NAME_check.npz: `in/X` is fed to the input X, and the output Y must be within
`allowed/Y` of `out/Y`. Each row has a state of its own, so rounding cannot grow from row to row.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np


def errors(session: Any, vectors: Any) -> dict[str, np.ndarray]:
    """Return each output's error in each row, as a share of what is allowed."""
    inputs = {key[3:]: vectors[key] for key in vectors if key.startswith("in/")}
    names, shares = [key[4:] for key in vectors if key.startswith("out/")], {}
    for name, found in zip(names, session.run(names, inputs), strict=True):
        error = abs(found.astype(float) - vectors[f"out/{name}"]) / vectors[f"allowed/{name}"]
        shares[name] = np.nan_to_num(error, nan=np.inf).reshape(len(found), -1).max(1)
    return shares


if __name__ == "__main__":
    vectors = np.load(Path(__file__).with_suffix(".npz"))
    model = sys.argv[1] if sys.argv[1:] else Path(__file__).with_name(str(vectors["model"]))
    for name, shares in errors(
        import_module("onnxruntime").InferenceSession(model), vectors
    ).items():
        if wrong := np.flatnonzero(shares > 1).tolist():
            sys.exit(f"FAILED: {name} disagrees in the rows {wrong}.")
    print(f"All {len(shares)} vectors agree.")
