"""Count the instructions and the stack that one step of exported C takes. Needs gcc and valgrind.

    python benchmarks/exported_c.py POLICY... [--against OTHER_CHECKOUT/src]

Each POLICY is a run or a policy file. The other checkout must be able to read it too.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS = 1_000
DRIVER = """
#include <stdlib.h>
#include "policy.h"

int main(void)
{
    static policy_state state;
    static policy_real action[POLICY_ACTION_SIZE], baseline[POLICY_ACTION_SIZE];
    float observation[POLICY_OBSERVATION_SIZE];
    policy_reset(&state);
    for (int step = 0; step < STEPS; step++) {
        for (int i = 0; i < POLICY_OBSERVATION_SIZE; i++) observation[i] = rand() % 2;
        if (policy_act(&state, observation, BASELINE action)) return 1;
    }
    return 0;
}
"""


def measure(policy: Path, source: Path) -> tuple[float, int]:
    """Return the instructions of a step, libm's included, and the bytes of all stack frames."""
    with tempfile.TemporaryDirectory() as name:
        folder, variables = Path(name), os.environ | {"PYTHONPATH": str(source.absolute())}

        def run(*command: object) -> str:
            options = {"cwd": folder, "env": variables, "capture_output": True, "text": True}
            return subprocess.run(list(map(str, command)), check=True, **options).stderr

        run(sys.executable, "-m", "trimtab", "export", policy.absolute(), "policy.c")
        (folder / "driver.c").write_text(DRIVER)
        baseline = "baseline," * ("*baseline" in (folder / "policy.h").read_text())
        run("gcc", "-O2", "-fstack-usage", "-c", "policy.c")
        run("gcc", f"-DSTEPS={STEPS}", f"-DBASELINE={baseline}", "driver.c", "policy.o", "-lm")
        report = run("valgrind", "--tool=callgrind", "--toggle-collect=policy_act", "./a.out")
        frames = (folder / "policy.su").read_text().splitlines()
    instructions = int(re.search(r"Collected : (\d+)", report)[1])
    acting = (line for line in frames if not re.search("_track|_checksum|sum_bits", line))
    return instructions / STEPS, sum(int(line.split("\t")[1]) for line in acting)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="+", type=Path)
    parser.add_argument("--against", type=Path)
    arguments = parser.parse_args()
    for policy in arguments.policies:
        time, stack = measure(policy, Path(__file__).parents[1] / "src")
        line = f"{policy.stem}: {time:,.0f} instructions, {stack:,} bytes of stack"
        if arguments.against:
            other_time, other_stack = measure(policy, arguments.against)
            line += f" ({time / other_time - 1:+.1%} and {stack / other_stack - 1:+.1%})"
        print(line, flush=True)
