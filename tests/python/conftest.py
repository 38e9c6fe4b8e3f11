import json
import sys
import textwrap

import pytest


@pytest.fixture
def run_script(job):
    """Runs Python text under `muster run`, and returns what each rank passed to `report`."""

    def run(flags, text, status=0):
        script = job.directory / "script.py"
        script.write_text(
            "import json, os, pathlib\n"
            "def report(value):\n"
            "    pathlib.Path(f'report-{os.environ[\"RANK\"]}').write_text(json.dumps(value))\n"
            + textwrap.dedent(text)
        )
        done = job.run(
            f"muster run {flags} --",
            sys.executable,
            script,
            status=status,
            env={"GLOO_SOCKET_IFNAME": "lo"},
        )
        assert "terminate called" not in done.stderr
        return [json.loads(path.read_text()) for path in sorted(job.directory.glob("report-*"))]

    return run
