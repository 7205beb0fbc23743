"""Shows a policy at work: in a window, or in a video file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.errors import RunError, TrimtabError, UsageError, require_extra
from trimtab.core.files import PARTIAL
from trimtab.core.references import blame
from trimtab.envs.multi_agent.adapter import TeamAdapter
from trimtab.envs.pixels import film
from trimtab.envs.source import Source
from trimtab.envs.tasks.drawing import PictureWindow
from trimtab.monitor.evaluation import Evaluation, evaluate
from trimtab.policy.team import AnyPolicy

Screen = Callable[[np.ndarray], None]
GIF_BYTES = 2**30
"""The limit on a GIF's frames, which are put together in memory."""


class VideoRecorder:
    """Plays a policy in an environment that draws itself."""

    def __init__(self, source: Source) -> None:
        source = replace(source.usual(), workers=0, loop="host")
        self._env: Any = source.make("rgb_array")
        self._simulators = source.around(self._env)
        self.description = self._simulators.description
        rate = getattr(self._env, "metadata", {}).get("render_fps") or 30
        self._rate: float = rate / source.action_repeat

    def screen(self, path: Path | None) -> AbstractContextManager[Screen | None]:
        """Open a video file, or with no path a window. Unity has a window of its own."""
        if isinstance(self._env, TeamAdapter):
            return nullcontext()
        return _video(path, self._rate) if path else _window(self._rate)

    def play(
        self, policy: AnyPolicy, seeds: Sequence[int], cap: int, screen: Screen | None
    ) -> Evaluation:
        theirs = self.description.interface.public.staged_like(policy.interface)
        policy.interface.require_same_spaces(theirs, "The policy", "the environment")

        def draw() -> None:
            if screen is None:
                return
            try:
                picture = film(self._env)
            except TrimtabError:
                raise
            except NotImplementedError:
                raise UsageError(
                    "The environment cannot draw. Have it take render_mode, and give it a "
                    "render() that returns a uint8 array [height, width, 3]."
                ) from None
            except Exception as error:
                is_mujoco = "mujoco" in blame(error)
                hint = " Without a display, set MUJOCO_GL=egl or osmesa." * is_mujoco
                raise UsageError(f"render() raised {blame(error)}.{hint}") from error
            screen(picture)

        episodes = []
        for seed in seeds:
            episodes.append(evaluate(policy, self._simulators, [seed], cap, draw))
            draw()
        return Evaluation.joined(episodes)

    def close(self) -> None:
        self._simulators.close()


@contextmanager
def _window(frames_per_second: float) -> Iterator[Screen]:
    with closing(PictureWindow(frames_per_second)) as opened:
        if not opened.is_visible:
            raise UsageError("There is no display to open a window on. Record a video instead.")
        yield opened.show


@contextmanager
def _video(path: Path, frames_per_second: float) -> Iterator[Screen]:
    """Give a function that adds a picture to the video. The file appears once it is whole."""
    kind = path.suffix.lower()
    if kind not in (".mp4", ".gif"):
        raise UsageError(f"{path} should end in .mp4 or .gif, which chooses the format.")
    require_extra("imageio_ffmpeg", "render", "A video")
    imageio = require_extra("imageio.v2", "render", "A video")
    partial, written = path.with_name(f".{path.stem}{PARTIAL}{kind}").absolute(), 0
    # Viewers slow a GIF down tenfold if its frames last less than 20 ms.
    every = 1 if kind == ".mp4" else int(np.ceil(frames_per_second / 50))
    options: dict[str, Any] = {"fps": frames_per_second, "macro_block_size": 2}
    if kind == ".gif":
        options = {"duration": 1000 * every / frames_per_second, "loop": 0}

    def add(picture: np.ndarray) -> None:
        nonlocal written
        if kind == ".gif" and written * picture.size > GIF_BYTES * every:
            raise UsageError(f"A GIF is limited to {GIF_BYTES >> 30} GB of frames. Write an .mp4.")
        if written % every == 0:
            rims = [(0, side % 2) for side in picture.shape[:2]]  # H.264 needs even sides.
            writer.append_data(np.pad(picture, [*rims, (0, 0)], "edge"))
        written += 1

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with imageio.get_writer(partial, **options) as writer:
            yield add
        partial.replace(path)
    except OSError as error:
        raise RunError(f"Could not write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)
