"""The folder that scripts/gpu-kit.sh fills."""

import shutil
import subprocess
import sys
from pathlib import Path

from gpu_check import CannotCheckError

FILES = ("kit.tar.gz", "python.txt", "source.txt")


class Kit:
    def __init__(self, folder: Path, unpacked: Path) -> None:
        self._folder, self._unpacked = folder.resolve(), unpacked
        self.packages = unpacked / "packages"  # Muster's wheel and pytest.
        self.installation = self.packages / "muster"
        self.programs = unpacked / "tests" / "bin"

    @property
    def description(self) -> str:
        return f"Muster: {(self._folder / 'source.txt').read_text().strip()}"

    def unpack(self) -> None:
        archive = self._folder / "kit.tar.gz"
        if not all((self._folder / name).is_file() for name in FILES):
            raise CannotCheckError(
                f"{self._folder} is not a folder with {', '.join(FILES)}: "
                "run `make gpu-kit` where there is a network"
            )
        made_for = (self._folder / "python.txt").read_text().strip()
        if made_for != (ours := "{}.{}".format(*sys.version_info)):
            raise CannotCheckError(
                f"the kit is for Python {made_for}, but this is {ours}: "
                f"set PYTHON, or run `make gpu-kit KIT_PYTHON={ours}`"
            )
        shutil.rmtree(self._unpacked, ignore_errors=True)
        self._unpacked.mkdir(parents=True)
        unpack = ["tar", "-xf", str(archive), "-C", str(self._unpacked), "packages", "tests"]
        if subprocess.run(unpack).returncode != 0:
            raise CannotCheckError(f"{archive} is damaged, or is no kit")
