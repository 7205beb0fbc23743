"""Pictures of the built-in tasks, made of thick lines."""

import os
from typing import NamedTuple

import numpy as np

from trimtab.core.errors import require_extra

SIZE = 256
GREY, BLUE, ORANGE = (170, 170, 170), (31, 97, 160), (230, 126, 34)


class Stroke(NamedTuple):
    start: tuple[float, float]
    end: tuple[float, float]
    radius: float
    color: tuple[int, int, int]


def paint(strokes: list[Stroke]) -> np.ndarray:
    """Draw strokes in the square [-1, 1]² as an RGB picture [SIZE, SIZE, 3]."""
    axis = np.linspace(-1, 1, SIZE)
    points = axis[None, :] - 1j * axis[:, None]
    picture = np.full((SIZE, SIZE, 3), 255.0)
    for start, end, radius, color in strokes:
        offset, line = points - complex(*start), complex(*end) - complex(*start)
        along = np.clip((offset / line).real, 0, 1) if line else 0
        cover = np.clip((radius - abs(offset - along * line)) * SIZE / 2 + 0.5, 0, 1)
        picture += cover[..., None] * (color - picture)
    return picture.round().astype(np.uint8)


class PictureWindow:
    """A window that shows pictures at a steady rate. Closing it counts as Ctrl-C."""

    def __init__(self, frames_per_second: float) -> None:
        self._pygame = pygame = require_extra("pygame", "render", "A window")
        self._rate, self._clock = frames_per_second, pygame.time.Clock()
        pygame.display.init()
        # With no display, SDL settles on a driver that shows nothing.
        chosen = "SDL_VIDEODRIVER" in os.environ
        self.is_visible = chosen or pygame.display.get_driver() not in ("offscreen", "dummy")

    def show(self, picture: np.ndarray) -> None:
        pygame, across = self._pygame, picture.swapaxes(0, 1)
        screen = pygame.display.get_surface() or pygame.display.set_mode(across.shape[:2])
        screen.blit(pygame.surfarray.make_surface(across), (0, 0))
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise KeyboardInterrupt
        pygame.display.flip()
        self._clock.tick(self._rate)

    def close(self) -> None:
        self._pygame.display.quit()
