"""Pictures of the built-in tasks, made of thick lines."""

from typing import NamedTuple

import numpy as np

SIZE = 256
GREY, BLUE, ORANGE = (170, 170, 170), (31, 97, 160), (230, 126, 34)


class Stroke(NamedTuple):
    start: tuple[float, float]
    end: tuple[float, float]
    radius: float
    color: tuple[int, int, int]


def paint(strokes: list[Stroke]) -> np.ndarray:
    """An RGB picture [SIZE, SIZE, 3] of the square [-1, 1]²."""
    axis = np.linspace(-1, 1, SIZE)
    points = axis[None, :] - 1j * axis[:, None]
    picture = np.full((SIZE, SIZE, 3), 255.0)
    for start, end, radius, color in strokes:
        offset, line = points - complex(*start), complex(*end) - complex(*start)
        along = np.clip((offset / line).real, 0, 1) if line else 0
        cover = np.clip((radius - abs(offset - along * line)) * SIZE / 2 + 0.5, 0, 1)
        picture += cover[..., None] * (color - picture)
    return picture.round().astype(np.uint8)


class Window:
    """Shows pictures at a steady rate. It needs the `render` extra."""

    def __init__(self, frames_per_second: int) -> None:
        import pygame

        self._pygame = pygame
        self._rate = frames_per_second
        self._screen = pygame.display.set_mode((SIZE, SIZE))
        self._clock = pygame.time.Clock()

    def show(self, picture: np.ndarray) -> None:
        self._pygame.surfarray.blit_array(self._screen, picture.swapaxes(0, 1))
        self._pygame.event.pump()
        self._pygame.display.flip()
        self._clock.tick(self._rate)

    def close(self) -> None:
        self._pygame.display.quit()
