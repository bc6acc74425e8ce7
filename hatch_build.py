"""Builds the C++ kernels into the package, so that it needs no compiler where it is installed.

Without a compiler the package is built without them. It then builds them on first use, or uses torch's operators.
"""

import runpy
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version, build_data):
        build = runpy.run_path(str(Path(self.root, "src/treadle/engine/compile/kernels/build.py")))
        folder = build["PREBUILT"]

        def library_for(target):
            if build["is_intact"](library := folder / target.file_name()):
                return library
            try:
                return build["build"](target, folder)
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"leaving out the {target.name} kernels: {getattr(error, 'stderr', error)}")
                return None

        with ThreadPoolExecutor() as pool:
            libraries = [library for library in pool.map(library_for, build["targets_for_this_machine"]()) if library]
        if libraries and version == "standard":
            build_data["artifacts"] += [f"/{library.relative_to(self.root).with_suffix('.*')}" for library in libraries]
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
