"""Refuses a job that is too large, from its settings alone, before any of it is made."""

import math
from collections.abc import Iterator
from itertools import pairwise

from trimtab.assembly.machine.hardware import first_device, free_memory
from trimtab.config.request import Config
from trimtab.core.errors import UsageError
from trimtab.spaces.interface import Interface

MOST_HOST_ENVS, MOST_WORKERS = 4_096, 512


def require_fitting(config: Config, interface: Interface) -> None:
    if (envs := config["envs"]) > MOST_HOST_ENVS and config["loop"] == "host":
        raise UsageError(f"envs is limited to {MOST_HOST_ENVS:,} in the host loop, got {envs:,}.")
    needs = dict(_needs(config, interface))
    if (total := 4 * sum(needs.values())) > (free := free_memory()):
        raise UsageError(
            f"This job needs about {total / 1e9:,.1f} GB beside replay, and {free / 1e9:,.1f} GB "
            f"are free. Lower {max(needs, key=needs.__getitem__)}."
        )


def _needs(config: Config, interface: Interface) -> Iterator[tuple[str, float]]:
    """Yield the settings behind each large part, and about how many numbers it holds."""
    given, each = config.given, interface.each
    numbers = sum(own.stack * own.layout.all_numbers for own in each)
    actions = sum(agent.action_size for agent in each)
    pixels = sum(agent.stack * agent.layout.pixels for agent in each)
    on_host, batch = given["loop"] == "host", given["batch_size"]
    if config.schema.learner.on_policy:
        batch = min(batch, given["block"] * given["envs"] * len(each))
    # A GPU holds the batch itself, and says so if it cannot.
    batch *= given["device"] == "cpu" or not first_device("gpu")
    rows = given["block"] * given["envs"] * (on_host or bool(batch))
    yield "block, envs or stack", 4 * rows * (numbers + pixels + actions + 8)
    yield "stack", 800 * numbers * given["normalize_observations"]
    groups = len({member.group for member in interface.team}) or 1
    for name in (name for name in given if name.endswith(".hidden")):
        part = name.removesuffix("hidden")
        copies, atoms = groups * given.get(f"{part}critics", 1), given.get(f"{part}atoms") or 1
        widths = [numbers // len(each) + actions, *given[name], atoms]
        # With gradients, Adam's two means, a target, and the copy that is saved.
        yield f"{name} or critics", 8 * copies * sum(map(math.prod, pairwise(widths)))
        yield f"batch_size or {name}", 4 * batch * copies * sum(widths)
    yield "batch_size or the number of options", max(_for_options(config, x, batch) for x in each)
    yield "the number of actions", config.schema.learner.workspace(actions)
    if pixels:
        channels = 32 * given["encoder.width"] / max(own.stack for own in each)
        yield "batch_size, pixels.size or encoder.width", batch * pixels * (4 + channels / 2)


def _for_options(config: Config, agent: Interface, batch: int) -> int:
    """Count the numbers that choices add. Each option has its own continuous action."""
    if not (options := sum(agent.choices)):
        return 0
    given, outputs = config.given, options * (1 + agent.action_size - options)
    head = (8 * max(given.get("actor.hidden", ())[-1:], default=1) + 4 * batch) * outputs
    if config.schema.learner.on_policy:  # The policy runs on a whole rollout at once.
        return int(head + 2 * given["block"] * given["envs"] * bool(batch) * outputs)
    # For each option, the policy acts on the whole batch and the critics rate that.
    critic = sum(given.get("critic.hidden", ())) + (given.get("critic.atoms") or 1)
    critic += agent.stack * agent.layout.all_numbers + agent.action_size
    return int(head + options * batch * (outputs + 2 * given.get("critic.critics", 1) * critic))
