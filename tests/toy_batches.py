"""Stand-ins that follow the protocols of torch, ManiSkill, mjlab and Isaac Lab."""

from types import SimpleNamespace

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

LIMIT, EDGE = 6, 1.2


class Tensor:
    """An array that NumPy can read only by DLPack, and only once it is on the CPU."""

    def __init__(self, array, device="gpu"):
        self.array, self.device = array, device

    def detach(self):
        return self

    def to(self, device):
        return Tensor(self.array, device)

    def cpu(self):
        return self.to("cpu")

    def __dlpack__(self, **options):
        assert self.device == "cpu"
        return self.array.__dlpack__(**options)

    def __getitem__(self, index):
        return Tensor(self.array[on_gpu(index)])

    def __setitem__(self, index, value):
        self.array[index if isinstance(index, slice) else on_gpu(index)] = value

    def __invert__(self):
        return Tensor(~self.array)

    def __and__(self, other):
        return Tensor(self.array & other.array)


def from_dlpack(array):
    return Tensor(np.from_dlpack(array), "cpu")


def manual_seed(seed):
    Carts.rng = np.random.default_rng(seed)


def on_gpu(tensor):
    assert tensor.device == "gpu"
    return tensor.array


class Carts:
    """Carts that actions move, until they pass the edge. All results share buffers."""

    is_vector_env, step_dt, max_episode_length = True, 0.02, LIMIT
    rng = np.random.default_rng(0)

    def __init__(self, num_envs=3, is_finite_horizon=False):
        self.num_envs, self.cfg = num_envs, SimpleNamespace(is_finite_horizon=is_finite_horizon)
        self.single_action_space = Box(-np.inf, np.inf, (1,))
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.single_observation_space = Dict(policy=Box(-9, 9, (1,)), critic=Box(-9, 9, (2,)))
        self.state = np.zeros((num_envs, 2), np.float32)  # The place, and the steps so far.
        self.episode_length_buf = Tensor(np.zeros(num_envs, int))
        self.everyone = Tensor(np.arange(num_envs))

    def observe(self):
        return {"policy": Tensor(self.state[:, :1]), "critic": Tensor(self.state)}

    def move(self, action):
        self.state += np.hstack([on_gpu(action), np.ones((self.num_envs, 1))])
        self.episode_length_buf.array += 1
        place, is_late = self.state[:, 0], self.episode_length_buf.array >= LIMIT
        return Tensor(-abs(place)), Tensor(abs(place) > EDGE), Tensor(is_late)

    def restart(self, indices, seed=None):
        if seed is not None:
            manual_seed(seed)
        self.state[rows := on_gpu(indices)] = 0
        self.state[rows, 0] = self.rng.uniform(-0.5, 0.5, len(rows))
        self.episode_length_buf[indices] = 0


class Isaac(Carts, gymnasium.Env):
    """It resets within a step, starts its clocks at random, and allows one instance."""

    __module__, is_open = "isaaclab.envs", False

    def __init__(self, **options):
        assert not Isaac.is_open
        Isaac.is_open = True
        super().__init__(**options)

    def _reset_idx(self, indices):
        self.restart(indices)

    def reset(self, seed=None, options=None):
        self.restart(self.everyone, seed)
        self.episode_length_buf = Tensor(self.rng.integers(1, LIMIT, self.num_envs))
        return self.observe(), {}

    def step(self, action):
        reward, terminated, truncated = self.move(action)
        if len(ended := np.flatnonzero(terminated.array | truncated.array)):
            self._reset_idx(Tensor(ended))
        return self.observe(), reward, terminated, truncated, {"log": {}}

    def close(self):
        Isaac.is_open = False


class Mjlab(Carts):
    """It is no Gymnasium environment, and has spaces of its own."""

    __module__ = "mjlab.envs"

    def __init__(self, **options):
        def own(*shape):
            return SimpleNamespace(shape=shape, dtype="float32", low=-np.inf, high=np.inf)

        super().__init__(**options)
        self.cfg.auto_reset = True
        self.single_action_space, self.action_space = own(1), own(self.num_envs, 1)
        self.single_observation_space = SimpleNamespace(spaces={"policy": own(1), "critic": own(2)})

    def reset(self, *, seed=None, env_ids=None, options=None):
        self.restart(env_ids or self.everyone, seed)
        return self.observe(), {}

    def step(self, action):
        reward, terminated, truncated = self.move(action)
        if self.cfg.auto_reset:
            self.restart(Tensor(np.flatnonzero(terminated.array | truncated.array)))
        return self.observe(), reward, terminated, truncated, {}


class ManiSkill(Carts, gymnasium.Env):
    """It resets only when asked, whatever its metadata says. To pass the edge is a success."""

    __module__, is_vector_env = "mani_skill.envs", False
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def reset(self, seed=None, options=None):
        self.restart((options or {}).get("env_idx", self.everyone), seed)
        return self.observe(), {}

    def step(self, action):
        reward, terminated, truncated = self.move(action)
        return self.observe(), reward, terminated, truncated, {"success": terminated}


class ManiSkillVector(VectorEnv):
    def __init__(self, auto_reset=True):
        self._env, self.auto_reset, self.device = ManiSkill(), auto_reset, "gpu"
        self.num_envs, self.reset = self._env.num_envs, self._env.reset

    @property
    def unwrapped(self):
        return self._env

    def step(self, action):
        observation, reward, terminated, truncated, info = self._env.step(action)
        if self.auto_reset and len(ended := np.flatnonzero(terminated.array | truncated.array)):
            final = {key: Tensor(part.array.copy()) for key, part in observation.items()}
            info = {"final_observation": final, "final_info": info}
            observation, _ = self.reset(options={"env_idx": Tensor(ended)})
        return observation, reward, terminated, truncated, info
