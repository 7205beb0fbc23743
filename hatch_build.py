"""Builds the C kernels into a wheel, or for an editable install into the checkout."""

import runpy
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = "src/trimtab/nets/kernels"


class Kernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        building = runpy.run_path(str(Path(self.root, KERNELS, "building.py")))
        shutil.rmtree(building["BUILT"], ignore_errors=True)
        if not (platform := building["this_platform"]()):
            return
        try:
            building["build"](platform, building["BUILT"])
        except (ImportError, OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"trimtab will run without its C kernels: {error}")
            return
        build_data["artifacts"].append(f"/{KERNELS}/built")
        build_data.update(pure_python=False, tag=f"py3-none-{platform.wheel_tag}")
