"""Decides which observations are pictures and how to read them, and captures rendered frames."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from trimtab.core.errors import TrimtabError, UsageError
from trimtab.core.fields import Needs, setting
from trimtab.core.references import blame
from trimtab.spaces.camera import LONGEST_SIDE, Camera
from trimtab.spaces.observations import show

LARGEST_TABLE = 2_000
"""An array without a picture's bounds is taken as plain numbers if it has at most this many."""


def has_picture_levels(black: float, white: float) -> bool:
    return (black, white) in ((0, 1), (0, 255), (-1, 1), (-0.5, 0.5))


@dataclass(frozen=True)
class Pixels:
    needs = Needs.PICTURES

    render: Literal["none", "alone", "beside"] = setting(
        "none",
        "Observe what render() draws: in place of the observation, or beside it.",
        needs=Needs.SIMULATOR,
    )
    layout: Literal["auto", "channels_last", "channels_first", "flat"] = setting(
        "auto", "How pictures are laid out; flat takes them as plain numbers.", needs=Needs.NOTHING
    )
    crop: tuple[int, ...] | None = setting(
        None, "The top, left, height and width of the part to keep.", least=0
    )
    size: tuple[int, ...] | None = setting(
        None, "The height and width to shrink to; one number for both.", least=1
    )
    grey: bool = setting(False, "Turn red, green and blue into one channel.")

    @property
    def is_set(self) -> bool:
        """Whether the user set an option for reading pictures, which implies there are some."""
        return self.layout != "auto" or bool(self.crop or self.size or self.grey)

    def camera(self, space: spaces.Box, name: str, is_picture: bool | None = None) -> Camera | None:
        """Return the space's Camera, or None for plain numbers. `is_picture` skips the guess."""
        shape = tuple(map(int, space.shape))
        is_picture = self._is_picture(space) if is_picture is None else is_picture
        if self.layout == "flat" or not is_picture:
            return None
        if not space.is_bounded() or np.abs([space.low, space.high]).max() > 1e10:
            raise UsageError(
                f"{name} is shaped like a picture, {shape}, but has no bounds to take as black "
                "and white. Give its space bounds, or set pixels.layout = flat for plain numbers."
            )
        axis = self._height_axis(shape, name)
        crop = self._crop(shape[axis], shape[axis + 1], name)
        if len(self.size or ()) > 2:
            raise UsageError(f"pixels.size should be one number or two, got {self.size}.")
        size = np.minimum(self.size or crop[2:], crop[2:]).tolist()
        levels = float(space.low.min()), float(space.high.max())
        colors = np.prod(shape) // np.prod(shape[axis : axis + 2])
        if self.grey and colors % 3 and colors > 1:
            raise UsageError(
                f"pixels.grey needs red, green and blue, but {name} has {colors} channels."
            )
        return Camera(shape, axis, levels, crop, tuple(size), self.grey and bool(colors > 1))

    def space(self, env: Any) -> spaces.Space[Any]:
        """Return the space of the observations that `observe` gives."""
        declared = env.observation_space
        if self.render == "none":
            return declared
        try:
            env.reset(seed=0)
            picture = spaces.Box(0, 255, film(env).shape, np.uint8)
        except TrimtabError:
            raise
        except Exception as error:
            raise UsageError(
                f"pixels.render needs reset() and render(), which raised {blame(error)}"
            ) from error
        if self.render == "alone":
            return picture
        parts = dict(declared.spaces) if isinstance(declared, spaces.Dict) else {"state": declared}
        if "pixels" in parts:
            raise UsageError(
                "pixels.render adds the key pixels, which the observation already has."
            )
        return spaces.Dict(parts | {"pixels": picture})

    def observe(self, env: Any, observation: Any) -> Any:
        if self.render == "none":
            return observation
        if self.render == "alone":
            return film(env)
        is_dict = isinstance(env.observation_space, spaces.Dict)
        return {**(observation if is_dict else {"state": observation}), "pixels": film(env)}

    def _is_picture(self, space: spaces.Box) -> bool:
        if self.layout != "auto" and len(space.shape) >= 3:
            return True
        shortest = 8 if space.dtype == np.uint8 else 16
        if sum(length >= shortest for length in space.shape) < 2:
            return False
        is_usual = space.dtype == np.uint8 or has_picture_levels(space.low.min(), space.high.max())
        return is_usual or self.is_set or space.low.size > LARGEST_TABLE

    def _height_axis(self, shape: tuple[int, ...], name: str) -> int:
        if len(shape) == 2 or self.layout == "channels_first":
            return len(shape) - 2
        if self.layout == "channels_last" or shape[-1] < min(shape[-3:-1]):
            return len(shape) - 3
        if shape[-3] < min(shape[-2:]):
            return len(shape) - 2
        raise UsageError(
            f"{name} has the shape {shape}, whose channels could come first or last. "
            "Set pixels.layout to channels_first, channels_last or flat."
        )

    def _crop(self, height: int, width: int, name: str) -> tuple[int, int, int, int]:
        if max(height, width) > LONGEST_SIDE:
            raise UsageError(f"{name} is over the limit of {LONGEST_SIDE} pixels a side.")
        match self.crop:
            case None:
                return 0, 0, height, width
            case top, left, rows, columns:
                if 0 < rows <= height - top and 0 < columns <= width - left:
                    return top, left, rows, columns
        raise UsageError(
            f"pixels.crop should be a top, left, height and width within the {height}×{width} "
            f"of {name}, got {self.crop}."
        )


def film(env: Any) -> np.ndarray:
    """Render the environment's current frame as an array [H, W, 3]."""
    picture = env.render() if hasattr(env, "render") else None
    if not (isinstance(picture, np.ndarray) and picture.dtype == np.uint8 and picture.ndim == 3):
        raise UsageError(
            f"render() should give a uint8 array [height, width, 3], got {show(picture)}. "
            'Have the environment take render_mode="rgb_array".'
        )
    return picture[..., :3] if picture.shape[-1] == 4 else picture
