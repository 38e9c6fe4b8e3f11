"""What `make package` has left in dist/."""

import subprocess
from pathlib import Path

import pytest
from harness import ROOT


def tarball() -> Path:
    found = sorted((ROOT / "dist").glob("muster-*-linux-x86_64.tar.gz"))
    if not found:
        pytest.skip("dist/ has no tarball; run `make package`")
    return found[-1]


def unpack(folder: Path) -> Path:
    folder.mkdir()
    subprocess.run(["tar", "-xf", tarball(), "--strip-components=1", "-C", folder], check=True)
    return folder
