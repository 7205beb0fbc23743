"""Runs trimtab's Unity script against the real mlagents-envs, with a scene in place of a player.

    python scripted_unity.py SCRIPT

The scene is named by the "player", and speaks Unity's protocol buffers. No socket is opened.
"""

import io
import runpy
import sys
from pathlib import Path

import numpy as np
from mlagents_envs import env_utils
from mlagents_envs.communicator import Communicator
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.observation_pb2 import PNG
from mlagents_envs.communicator_objects.unity_output_pb2 import UnityOutputProto
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.exception import UnityWorkerInUseException
from PIL import Image

BEHAVIOR = "Toy?team=0"


def agent(number, observation, reward=0.0, end=None):
    return {"id": number, "observation": observation, "reward": reward, "end": end}


class Aim:
    """Three copies. Each is paid for half its cue, and interrupted after five steps."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        self.t, self.cues = 0, self.rng.uniform(-1, 1, 3)
        return [agent(n, [cue]) for n, cue in enumerate(self.cues)]

    def step(self, actions):
        rewards = {n: -((action - self.cues[n] / 2) ** 2) for n, action in actions.items()}
        self.t, self.cues = self.t + 1, self.rng.uniform(-1, 1, 3)
        order = self.rng.permutation(3)
        if self.t % 5:
            return [agent(n, [self.cues[n]], rewards[n]) for n in order]
        ends = [agent(n, [0], rewards[n], "interrupted") for n in order]
        return [agent(n, [self.cues[n]]) for n in order] + ends


class Staggered:
    """Each agent sees (name, time), and is paid 1,000·name + its last action.

    Name 1 decides at even times, and terminates and starts again under its id at 4.
    Name 2 decides at 1, 4 and 7, is interrupted at 9 between decisions, and comes back as id 30.
    """

    def __init__(self, seed):
        self.held = {}

    def reset(self):
        self.t = 0
        return [agent(10, [1, 0])]

    def step(self, actions):
        self.t, self.held = self.t + 1, {**self.held, **actions}
        t, out = self.t, []
        if t == 4:
            out += [agent(10, [1, 0.5]), agent(10, [1, t], 1000 + self.held[10], "terminated")]
        elif t % 2 == 0:
            out += [agent(10, [1, t], 1000 + self.held[10])]
        if t in (1, 4, 7, 9):
            out += [agent(20, [2, t], 2000 + self.held.get(20, 0), "interrupted" * (t == 9))]
        return out + [agent(30, [2, t])] * (t > 9 and t % 3 == 0)


class Dying(Aim):
    steps = 0

    def step(self, actions):
        self.steps += 1
        return super().step(actions) if self.steps < 150 else None


class Camera(Aim):
    """Shows the cue's size as a shade of red, too."""


class Old(Aim):
    pass


class Scripted(Communicator):
    def __init__(self, worker_id, base_port, timeout_wait):
        if worker_id == 7:
            raise UnityWorkerInUseException(worker_id)
        self.deciders = []

    def initialize(self, inputs, poll_callback=None):
        self.scene = globals()[Path(launched[0]).name](inputs.rl_initialization_input.seed)
        output = UnityOutputProto()
        old = isinstance(self.scene, Old)
        output.rl_initialization_output.communication_version = "0.15.0" if old else "1.5.0"
        output.rl_initialization_output.capabilities.baseRLCapabilities = True
        return output

    def exchange(self, inputs, poll_callback=None):
        request = inputs.rl_input
        if request.side_channel:
            with open("launches.txt", "a") as file:
                print(*launched[1], np.float32(3).tobytes() in request.side_channel, file=file)
        if request.command == RESET:
            agents = self.scene.reset()
        else:
            actions = [own.continuous_actions[0] for own in request.agent_actions[BEHAVIOR].value]
            agents = self.scene.step(dict(zip(self.deciders, actions, strict=True)))
        if agents is None:
            return None
        self.deciders = [own["id"] for own in agents if not own["end"]]
        output = UnityOutputProto()
        if request.command == RESET:
            brain = output.rl_initialization_output.brain_parameters.add(brain_name=BEHAVIOR)
            brain.action_spec.num_continuous_actions = 1
        for own in agents:
            self.describe(output.rl_output.agentInfos[BEHAVIOR].value.add(), own)
        return output

    def describe(self, info, own):
        info.id, info.reward = own["id"], own["reward"]
        info.done, info.max_step_reached = bool(own["end"]), own["end"] == "interrupted"
        if isinstance(self.scene, Camera):
            file = io.BytesIO()
            Image.new("RGB", (20, 16), (round(200 * abs(own["observation"][0])), 7, 9)).save(
                file, "PNG"
            )
            info.observations.add(
                shape=[3, 16, 20], compression_type=PNG, compressed_data=file.getvalue()
            )
        info.observations.add(shape=[len(own["observation"])]).float_data.data.extend(
            own["observation"]
        )

    def close(self):
        pass


launched = ["Aim", ["editor"]]


def launch(name, arguments):
    launched[:] = name, arguments


env_utils.launch_executable = launch
UnityEnvironment._get_communicator = staticmethod(Scripted)
runpy.run_path(sys.argv[1], run_name="__main__")
