"""The script that drives a Unity player, and the messages that it exchanges with trimtab.

It runs under the user's Python 3.10, so it imports nothing of trimtab. A message is a line of JSON.
"""

import base64
import contextlib
import json
import os
import signal
import sys
from typing import IO, Any

import numpy as np

PORTS_TO_TRY = 256


def dump(message: Any, file: IO[bytes]) -> None:
    def describe(array: np.ndarray) -> dict[str, Any]:
        data = base64.b64encode(array.astype("<f4").tobytes()).decode()
        return {"float32": data, "shape": array.shape}

    file.write(json.dumps(message, default=describe).encode() + b"\n")


def load(file: IO[bytes]) -> Any:
    def revive(entry: dict[str, Any]) -> Any:
        if entry.keys() != {"float32", "shape"}:
            return entry
        return np.frombuffer(base64.b64decode(entry["float32"]), "<f4").reshape(entry["shape"])

    line = file.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=revive)


def keep_to_loopback() -> None:
    """Bind gRPC to localhost. mlagents-envs always listens on all interfaces, unauthenticated."""
    import grpc

    make_server = grpc.server

    def local_server(*arguments: Any, **options: Any) -> Any:
        server = make_server(*arguments, **options)
        add_port = server.add_insecure_port
        server.add_insecure_port = lambda address: add_port(address.replace("[::]", "localhost"))
        return server

    grpc.server = local_server


def connect(settings: dict[str, Any]) -> Any:
    from mlagents_envs.environment import UnityEnvironment
    from mlagents_envs.exception import UnityWorkerInUseException
    from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel

    keep_to_loopback()
    engine = EngineConfigurationChannel()
    engine.set_configuration_parameters(time_scale=settings["time_scale"])
    first, player = settings["worker_id"], settings["player"]
    last = first + PORTS_TO_TRY if player else first
    for worker in range(first, last + 1):
        try:
            return UnityEnvironment(
                player,
                worker_id=worker,
                seed=(settings["seed"] + worker) % 2**31,
                no_graphics=settings["no_graphics"],
                timeout_wait=settings["timeout"],
                side_channels=[engine],
            )
        except UnityWorkerInUseException:  # Evaluation and other runs have players of their own.
            if worker == last:
                raise
    return None


def report(env: Any) -> dict[str, Any]:
    def listed(steps: Any) -> dict[str, Any]:
        rewards = steps.reward + steps.group_reward
        return {"ids": steps.agent_id.tolist(), "observations": steps.obs, "rewards": rewards}

    behaviors = {}
    for name, spec in env.behavior_specs.items():
        decisions, terminals = env.get_steps(name)
        behaviors[name] = {
            "shapes": [sensor.shape for sensor in spec.observation_specs],
            "continuous": spec.action_spec.continuous_size,
            "discrete": spec.action_spec.discrete_size,
            "decisions": listed(decisions),
            "terminals": {**listed(terminals), "interrupted": terminals.interrupted.tolist()},
        }
    return {"behaviors": behaviors}


def serve(source: IO[bytes], sink: IO[bytes]) -> None:
    """Connect to Unity, then answer each message: step with its actions, or reset on None."""
    settings = load(source)
    with contextlib.closing(connect(settings)) as env:
        from mlagents_envs.base_env import ActionTuple

        while True:
            actions = load(source)
            for name, continuous in (actions or {}).items():
                env.set_actions(name, ActionTuple(continuous=continuous))
            env.reset() if actions is None else env.step()
            dump(report(env), sink)
            sink.flush()


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # Stay up until the parent has saved.
    sink = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What Unity prints must not reach the pipe.
    try:
        serve(sys.stdin.buffer, sink)
    except EOFError:
        pass
    except Exception as error:
        dump({"error": type(error).__name__, "text": str(error)}, sink)
        sink.flush()


if __name__ == "__main__":
    main()
