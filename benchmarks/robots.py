"""Trains policies that need a learned memory or a teacher. `repeat` needs the popgym package.

python benchmarks/robots.py [ROW ...] [--seeds 0 1 2] [--out FOLDER]
"""

from collections import deque
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import stored
from gymnasium.spaces import Box, Dict

import trimtab

ARM = """<mujoco><option timestep="0.005" integrator="implicitfast"/>
<default><joint axis="0 1 0" damping="0.3" armature="0.02" range="-150 150"/>
<geom type="capsule" size="0.02" contype="0" conaffinity="0" mass="0.3"/></default>
<worldbody><body><joint name="a"/><geom fromto="0 0 0 0 0 -.25"/>
<body pos="0 0 -.25"><joint name="b"/><geom fromto="0 0 0 0 0 -.2"/>
<body pos="0 0 -.2"><joint name="c"/><geom fromto="0 0 0 0 0 -.1"/>
<geom type="sphere" pos="0 0 -.1" size=".03" mass="{payload}"/><site pos="0 0 -.1"/>
</body></body></body></worldbody>
<actuator><motor joint="a"/><motor joint="b"/><motor joint="c"/></actuator></mujoco>"""


class Arm(gymnasium.Env):
    """Three links under gravity at 50 Hz. `secret` has the payload, the delay and its queue."""

    metadata = {"dt": 0.02}  # noqa: RUF012
    action_space = Box(np.float32([-8, -4, -1.5]), np.float32([8, 4, 1.5]))
    observation_space = Dict(
        sensors=Box(-np.inf, np.inf, (10,)), secret=Box(-np.inf, np.inf, (11,))
    )

    def __init__(self):
        self.plants = [
            (mass, mujoco.MjModel.from_xml_string(ARM.format(payload=mass)))
            for mass in np.linspace(0.1, 0.6, 11)
        ]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        self.payload, self.model = self.plants[rng.integers(len(self.plants))]
        self.data, self.delay, self.time = mujoco.MjData(self.model), rng.integers(4), 0
        self.data.qpos[:] = rng.uniform(-0.2, 0.2, 3)
        mujoco.mj_forward(self.model, self.data)
        reach, angle = rng.uniform(0.3, 0.5), rng.uniform(-1.5, 1.5)
        self.goal = reach * np.array([np.sin(angle), -np.cos(angle)])
        self.sent = deque([np.zeros(3)] * 4, maxlen=4)
        return self.observe(), {}

    def step(self, action):
        self.sent.append(np.array(action))
        self.data.ctrl[:] = self.sent[-1 - self.delay]
        mujoco.mj_step(self.model, self.data, 4)
        self.time += 1
        observation = self.observe()
        distance = float(np.linalg.norm(observation["sensors"][-2:]))
        return observation, -distance, False, self.time >= 100, {"is_success": distance < 0.03}

    def observe(self):
        gap = self.goal - self.data.site_xpos[0][[0, 2]]
        sensors = np.concatenate([self.data.qpos, self.data.qvel, self.goal, gap], dtype="f")
        secret = np.concatenate([[self.payload, self.delay], *list(self.sent)[1:]], dtype="f")
        return {"sensors": sensors, "secret": secret}


def repeat_previous() -> gymnasium.Env:
    from popgym.envs.repeat_previous import RepeatPreviousMedium

    return RepeatPreviousMedium()


HERE = Path(__file__).resolve()
STUDENT = {"privileged": ["secret"], "recurrent": True, "recurrent_width": 16, "actor.hidden": [32]}
ROWS = {
    "repeat": {"env": f"{HERE}:repeat_previous", "recurrent": True},
    "cheetah": {"env": f"{HERE.with_name('control.py')}:cheetah_positions", "recurrent": True},
    "cheetah-whole": {"env": "HalfCheetah-v5", "steps": 500_000},
    "teacher": {"env": f"{HERE}:Arm"},
    "student": {"env": f"{HERE}:Arm", **STUDENT},
}


def measure(row: str, seed: int, out: Path) -> stored.Figures:
    taught = {"teacher": out / f"teacher-{seed}"} if row == "student" else {}
    shared = {"seed": seed, "out": out / f"{row}-{seed}", "quiet": True}
    run = trimtab.train("auto", **shared, **ROWS[row], **taught)
    played = run.evaluate(20 if "cheetah" in row else 100)
    return {
        "steps": run.record["steps"],
        "weights": sum(array.size for array in run.policy().weights.values()),
        "return": played.mean,
        "success": "–" if played.success_rate is None else played.success_rate,
        "seconds": round(run.record["seconds"]["total"]),
    }


if __name__ == "__main__":
    stored.measure_each(
        stored.parser(__doc__, ROWS, "robots").parse_args(), measure, {"robots": ROWS}
    )
