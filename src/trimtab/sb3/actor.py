"""Rebuilds a model's actor from trimtab's layers, under the names that its learners use."""

import re
from collections.abc import Iterator

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.protocols import Layer
from trimtab.core.types import Weights
from trimtab.nets.hybrid import Choose
from trimtab.nets.layers import Activation, Dense, Nonlinearity
from trimtab.sb3.archive import Archive
from trimtab.sb3.inputs import Inputs
from trimtab.sb3.pickles import as_array, name_of
from trimtab.spaces.actions import Bounds
from trimtab.spaces.interface import Interface

_POLICIES = {
    f"stable_baselines3.{home}.policies.{name}": algorithm
    for algorithm, home, names in (
        ("ppo", "common", ("ActorCriticPolicy", "MultiInputActorCriticPolicy")),
        ("sac", "sac", ("SACPolicy", "MultiInputPolicy")),
        ("td3", "td3", ("TD3Policy", "MultiInputPolicy")),
    )
    for name in names
}
_EXTRACTORS = r"stable_baselines3\.common\.torch_layers\.(Flatten|Combined)Extractor"
_ACTIVATIONS: dict[str, Nonlinearity] = {
    "ReLU": "relu", "Tanh": "tanh", "ELU": "elu", "SiLU": "silu", "LeakyReLU": "relu",
}  # fmt: skip
LEAK, MEAN_LIMIT = 0.01, 2.0
"""The defaults of LeakyReLU's slope, and of SAC's `clip_mean`."""
_PARTS = {
    "ppo": ("mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net"),
    "sac": ("actor.latent_pi", "actor.mu"),
    "td3": ("actor.mu",),
    "ddpg": ("actor.mu",),
}
"""The modules from features to action. Before 1.8, PPO's actor could share layers."""

Product = tuple[np.ndarray, np.ndarray]
"""The weight [inputs, outputs] and the bias of a dense layer."""


def algorithm_of(archive: Archive) -> str:
    """Name the model's algorithm, and refuse a policy whose code is not the library's own MLP."""
    only = "Only PPO, SAC, TD3 and DDPG with MlpPolicy or MultiInputPolicy can be imported."
    if (policy := name_of(archive["policy_class"])) not in _POLICIES:
        raise UsageError(f"The policy of {archive.path} is {policy}. {only}")
    options, algorithm = archive["policy_kwargs"] or {}, _POLICIES[policy]
    extractor = options.get("features_extractor_class")
    if extractor is not None and not re.fullmatch(_EXTRACTORS, name_of(extractor)):
        raise UsageError(
            f"The features extractor of {archive.path} is {name_of(extractor)}, and a policy file "
            "holds no code."
        )
    if algorithm == "ppo" and "clip_range" not in archive.entries:
        raise UsageError(f"{archive.path} is from A2C, TRPO or the like. {only}")
    is_ddpg = algorithm == "td3" and (archive["policy_delay"], archive["target_noise_clip"]) == (
        1,
        0,
    )
    return "ddpg" if is_ddpg else algorithm


def rebuilt(
    archive: Archive, algorithm: str, interface: Interface, inputs: Inputs
) -> tuple[list[Layer], Weights]:
    """Return the layers from standardized inputs to an action in [-1, 1] units, and weights."""
    tensors, options = archive.tensors(), archive["policy_kwargs"] or {}
    if any(re.search(r"(?<!sde_)features_extractor\.", name) for name in tensors):
        raise UsageError(f"{archive.path} has a CNN, or another features extractor with weights.")
    activation = _activation(options.get("activation_fn"), algorithm)
    has_sde, bounds = bool(archive["use_sde"]), interface.bounds
    squashes = algorithm != "ppo" or bool(options.get("squash_output"))
    if algorithm == "ppo" and squashes and not has_sde:
        raise UsageError(f"{archive.path} has squash_output without gSDE, which is not supported.")

    def chain(*parts: str) -> list[Product]:
        first, *others = (each for part in parts for each in _products(tensors, part))
        products = [inputs.absorbed(*first), *others]
        return _with_leaks(products) if activation == "LeakyReLU" else products

    *hidden, (weight, bias) = chain(*_PARTS[algorithm])
    kinds, size = [_ACTIVATIONS[activation]] * len(hidden), len(bias)
    ending: list[Layer] = [Activation("tanh")]
    weights: Weights = {}
    if not isinstance(bounds, Bounds):
        ending, weights["log_std"] = [Choose(0, interface.choices, False)], np.zeros(0)
        if 2 * size == sum(interface.choices):  # MultiBinary has one logit for two options.
            pairs = np.kron(np.eye(size), [0, 1])
            weight, bias = weight @ pairs, bias @ pairs
    elif not squashes:  # PPO acts in the environment's own units, and is clipped to its bounds.
        _, _, center, radius = bounds.arrays
        radius = np.where(radius > 0, radius, 1)
        ending, weight, bias = [], weight / radius, (bias - center) / radius
        weights |= {} if has_sde else {"log_std": tensors["log_std"] - np.log(radius)}
    elif algorithm == "sac" and not has_sde:
        weights |= _named("log_std", chain("actor.latent_pi", "actor.log_std")[-1])
    elif algorithm == "sac" and (limit := as_array(options.get("clip_mean", MEAN_LIMIT))) > 0:
        # Under gSDE the mean is clipped, which is relu(x + limit) - relu(x - limit) - limit.
        hidden.append((np.hstack([weight, weight]), np.hstack([bias + limit, bias - limit])))
        kinds.append("relu")
        weight, bias = np.vstack([np.eye(size), -np.eye(size)]), np.full(size, -limit)
    layers: list[Layer] = []
    for depth, (product, kind) in enumerate(zip(hidden, kinds, strict=True)):
        weights |= _named(name := f"hidden{depth}", product)
        layers += Dense(name, len(product[1])), Activation(kind)
    return [*layers, Dense("action", len(bias)), *ending], weights | _named(
        "action", (weight, bias)
    )


def _activation(given: object, algorithm: str) -> str:
    if given is None:
        return "Tanh" if algorithm == "ppo" else "ReLU"
    if (name := name_of(given).removeprefix("torch.nn.modules.activation.")) not in _ACTIVATIONS:
        raise UsageError(
            f"activation_fn is {name}, and should be one of {', '.join(_ACTIVATIONS)}."
        )
    return name


def _products(tensors: Weights, part: str) -> Iterator[Product]:
    """Yield a Linear module, or those of a Sequential that has an activation after each."""
    names = {name for name in tensors if name.startswith(f"{part}.")}
    stems = [f"{part}.{place}" for place in range(0, len(names), 2)]
    stems = [part] if f"{part}.weight" in names else stems
    if names != {f"{stem}.{end}" for stem in stems for end in ("weight", "bias")}:
        raise UsageError(f"The model's {part} has other layers than those of an MlpPolicy.")
    for stem in stems:
        yield tensors[f"{stem}.weight"].T.astype(float), tensors[f"{stem}.bias"].astype(float)


def _with_leaks(products: list[Product]) -> list[Product]:
    """Double the hidden layers, as LeakyReLU is relu(x) - LEAK * relu(-x)."""
    doubled = products[:1]
    for later, later_bias in products[1:]:
        weight, bias = doubled.pop()
        doubled.append((np.hstack([weight, -weight]), np.hstack([bias, -bias])))
        doubled.append((np.vstack([later, -LEAK * later]), later_bias))
    return doubled


def _named(name: str, product: Product) -> Weights:
    return {f"{name}.weight": product[0], f"{name}.bias": product[1]}
