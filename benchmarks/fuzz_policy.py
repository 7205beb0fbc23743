"""Fuzzes the policy reader with changed copies of the stored policies.

    python benchmarks/fuzz_policy.py [--minutes 60] [--seed 0] [--out runs/fuzz]

A file must either be refused with a UsageError, or act and export. It gets 4 GB and five seconds.
The first file of each other outcome is kept. The minutes are processor time.
"""

import argparse
import copy
import json
import random
import resource
import shutil
import signal
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy

import trimtab
from trimtab.core.files import load_tensors
from trimtab.export import export

FORMATS = Path(__file__).parent.parent / "tests" / "formats"
ODD = [
    *(None, True, False, "", "x", "*/", "\ud800", "float16", "object", "Dense", "Vision", [], {}),
    *(0, 1, -1, 2, 3, 0.5, 255, 8192, 10**6, 2**31, 10**12, 2**63, 10**400, 1e-300, 1e300),
    *(float("nan"), float("inf"), [0], [[]], [10**6] * 2, [1] * 70, ["a", 0]),
    *("Residual", {"type": "Residual", "layers": []}),
]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def mutate(rng, tensors, header):
    tensors, header = dict(tensors), copy.deepcopy(header)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        everywhere = list(places(header))
        (node, key), (other, other_key) = rng.choices(everywhere, k=2)
        match rng.randrange(10):
            case 0:
                del node[key]
            case 1:
                node[key] = copy.deepcopy(other[other_key])
            case 2 if isinstance(node, list):
                node.insert(rng.randrange(len(node)), copy.deepcopy(node[key]))
            case 3 if isinstance(node[key], int | float) and abs(node[key]) < 1e99:
                node[key] = rng.choice([node[key] + 1, node[key] - 1, 2 * node[key], -node[key]])
            case 4:
                array = tensors[name := rng.choice(sorted(tensors))]
                changed = [array.T, array[None], array[:1], array[:0], array * np.nan, array * 1e30]
                changed += [array.astype(kind) for kind in (np.float16, float, np.int8, bool)]
                tensors[name] = np.array(rng.choice(changed), order="C")
            case 5 if isinstance(node[key], dict) and "type" in node[key]:
                for _ in range(rng.choice([1, 1, 2, 8, 9])):  # No stored policy nests.
                    node[key] = {"type": "Residual", "layers": [node[key]]}
            case _:
                node[key] = copy.deepcopy(rng.choice(ODD))
    content = bytearray(safetensors.numpy.save(tensors, {"trimtab": json.dumps(header)}))
    for _ in range(rng.choice([0] * 9 + [1, 8])):
        content[rng.randrange(len(content))] = rng.choice([rng.randrange(256), *b"0123456789"])
    return content[: rng.randrange(len(content))] if rng.random() < 0.01 else content


def observation_for(policy):
    observation = {}
    for field in policy.interface.fields:
        if field.constant is None:
            fill = field.starts or (field.camera.levels[0] if field.camera else 0.0)
            place = observation
            for key in ("root", *field.path)[:-1]:
                place = place.setdefault(key, {}) if isinstance(place, dict) else {}
            if isinstance(place, dict):
                place[("root", *field.path)[-1]] = np.resize(fill, field.shape)
    return observation["root"]


def use(path, kind):
    policy = trimtab.load_policy(path)
    for own in getattr(policy, "agents", {None: policy}).values():
        action = own(observation_for(own))
        assert np.shape(action) == own.interface.bounds.shape
        assert np.isfinite(action).all()
    if kind:
        export(own, path.with_suffix(kind), overwrite=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/fuzz"))
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    warnings.simplefilter("ignore", RuntimeWarning)

    def too_slow(*_):
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, too_slow)
    rng, outcomes = random.Random(arguments.seed), Counter()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
        for archive in FORMATS.glob("*.zip"):
            shutil.unpack_archive(archive, Path(folder, archive.stem))
        files = sorted(Path(folder).glob("*/*/policy.safetensors"))
        corpus, path = [load_tensors(file, "policy") for file in files], Path(folder, "changed")
        while time.process_time() < 60 * arguments.minutes:
            path.write_bytes(mutate(rng, *rng.choice(corpus)))
            signal.setitimer(signal.ITIMER_VIRTUAL, 5)
            try:
                use(path, rng.choice([None, None, ".c", ".c", ".onnx"]))
                outcome = "worked"
            except (trimtab.UsageError, trimtab.RunError) as error:
                outcome = type(error).__name__
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                frame = [
                    each for each in frames if "trimtab" in each.filename or each is frames[1]
                ][-1]
                outcome = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
                if outcome not in outcomes:
                    arguments.out.mkdir(parents=True, exist_ok=True)
                    shutil.copy(path, arguments.out / outcome)
                    print(outcome, ascii(str(error)[:200]), flush=True)
            outcomes[outcome] += 1
    print(f"{time.process_time() / 60:.0f} minutes: {dict(outcomes)}")


if __name__ == "__main__":
    main()
