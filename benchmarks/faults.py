"""Plants classic faults of RL code one at a time in a copy of the source, and runs a test on each.

    python benchmarks/faults.py [FAULT ...]

It exits with 1 if a fault goes unnoticed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).absolute().parent.parent


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    test: str


TD3, SAC, PPO = (f"test_updates.py::test_{name}" for name in ("td3", "sac", "ppo"))
REPLAY = "test_replay.py::test_batches_match_the_model"
FAULTS = {
    "truncation-as-termination": Fault(
        "loops/collector.py",
        "= outcome[1:4]",
        "= outcome.reward, outcome.terminated | outcome.truncated, outcome.truncated",
        "test_learners.py::test_a_time_limit_keeps_the_value_and_a_termination_ends_it[td3]",
    ),
    "one-target-noise-a-batch": Fault(
        "learners/td3.py", "normal(key, action.shape)", "normal(key, action.shape[1:])", TD3
    ),
    "one-noise-for-all-environments": Fault(
        "explore/action_noise.py",
        "shape = (self.block, self.spec.envs, self.spec.actions)",
        "shape = (self.block, 1, self.spec.actions)",
        "test_exploration.py::test_noise_is_independent_across_steps_environments_and_actions",
    ),
    "stale-normalizer": Fault(
        "agent/actor_learner.py",
        "_count_observations(state.moments, shown)",
        "_count_observations(state.moments, "
        "shown._replace(position=40 - clock.tick + 0 * shown.position))",
        "test_run.py::test_statistics_are_those_of_all_observations_so_far",
    ),
    "next-observation-not-normalized": Fault(
        "agent/preprocessor.py",
        "next_observation=view(rows.next_observation, successors)",
        "next_observation=rows.next_observation",
        "test_spaces.py::test_observation_units_do_not_change_learning",
    ),
    "n-step-discounted-once": Fault(
        "replay/returns.py", "each, discount * self.discount,", "each, discount,", REPLAY
    ),
    "n-step-across-episodes": Fault(
        "replay/returns.py",
        "taken &= within[:, step] & ~closed[:, step - 1]",
        "taken &= within[:, 0]",
        REPLAY,
    ),
    "priority-alpha-twice": Fault(
        "replay/priorities.py",
        "size**self.alpha",
        "(size**self.alpha) ** self.alpha",
        "test_priorities.py::test_frequencies_match_the_priorities",
    ),
    "larger-twin": Fault("nets/critic.py", "batch, values.min(0)", "batch, values.max(0)", TD3),
    "online-critic-in-target": Fault(
        "nets/critic.py", "own in targets.values()", "own in critics.weights.values()", TD3
    ),
    "target-moves-the-wrong-share": Fault(
        "learners/sac.py", "critics, self.tau)", "critics, 1 - self.tau)", SAC
    ),
    "discount-added": Fault(
        "nets/losses.py",
        "batch.discount * next_value",
        "batch.discount + next_value",
        "test_updates.py::test_naf",
    ),
    "no-tanh-correction": Fault("nets/distributions.py", " - log_slope.sum(-1)", "", SAC),
    "advantages-across-episodes": Fault("learners/ppo.py", ", 1) * continues", ", 1)", PPO),
    "clipped-action-in-ppo": Fault(
        "agent/actor_learner.py",
        "if not self.learner.on_policy:\n            action = clip",
        "if True:\n            action = clip",
        "test_exploration.py::test_a_critic_learns_the_applied_action_and_ppo_the_drawn_one",
    ),
    "ou-noise-never-reset": Fault(
        "explore/action_noise.py",
        "carry * (position[:, None] > 0)",
        "carry",
        "test_exploration.py::test_ou_noise_starts_afresh_with_each_episode",
    ),
    "hindsight-reward-a-step-early": Fault(
        "replay/hindsight.py",
        "achieved = self._achieved(rows.next_observation)",
        "achieved = self._achieved(rows.observation)",
        REPLAY,
    ),
}


def run_tests(faults: list[Fault], **variables: str) -> subprocess.CompletedProcess[str]:
    tests = {f"tests/{fault.test}" for fault in faults}
    command = [sys.executable, "-m", "pytest", "-x", "-n0", "-m", "", "--tb=line", *sorted(tests)]
    env = os.environ | variables
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def is_caught(fault: Fault) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        file = shutil.copytree(ROOT / "src/trimtab", Path(folder, "trimtab")) / fault.file
        text = file.read_text("utf-8")
        if text.count(fault.right) != 1:
            sys.exit(f"{fault.file} should have {fault.right!r} once.")
        file.write_text(text.replace(fault.right, fault.wrong), "utf-8")
        done = run_tests([fault], PYTHONPATH=folder)
    # A crash would show only that the planted line does not run.
    if done.returncode and "assert" not in done.stdout.lower():
        sys.exit(done.stdout + done.stderr)
    return bool(done.returncode)


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(FAULTS):
        sys.exit(f"{__doc__}\nThe faults are {', '.join(FAULTS)}.")
    names, caught = sys.argv[1:] or list(FAULTS), []
    if (sound := run_tests([FAULTS[name] for name in names])).returncode:
        sys.exit(f"The tests fail with no fault planted.\n{sound.stdout}")
    for name in names:
        caught.append(is_caught(FAULTS[name]))
        print(
            f"| {name} | {'caught' if caught[-1] else 'MISSED'} | {FAULTS[name].test} |", flush=True
        )
    sys.exit(not all(caught))
