"""Roles, the record of changes, credentials made in advance, and certificates of one's own."""

import getpass
import json
import shutil
import socket

import pytest
from harness import free_port, wait_for


def only(job, role, source=None):
    """A folder with that role's file and no other."""
    folder = job.directory / role
    folder.mkdir()
    shutil.copy((source or job.folder) / f"{role}.json", folder)
    return folder


def test_each_role_can_do_its_part_and_no_more(job):
    daemon = job.start("musterd --world 1")
    job.run("muster status --wait --timeout 1", status=1)
    agent, viewer = only(job, "agent"), only(job, "viewer")
    shutil.copy(viewer / "viewer.json", job.directory / "agent.json")
    assert "viewer's token does not allow" in job.run("muster-worker --job .", status=1).stderr
    job.start(f"muster-worker --job {agent}")
    job.ask(f"status --wait --job {viewer}")
    for question in ("ranks", "rank 0", "topology", "profile show", "timings", "steps", "events"):
        job.ask(f"{question} --job {viewer}")
    assert "agent's token" in job.run(f"muster ranks --job {agent}", status=1).stderr
    for folder in (agent, viewer):
        for change in ("profile on", "profile reset", "stop"):
            assert "does not allow" in job.run(f"muster {change} --job {folder}", status=1).stderr

    for change in ("profile on --ops =send", "profile reset", "stop"):
        job.ask(change)
    daemon.finish()
    changes = [event for event in job.ask("events")["events"] if event["kind"] == "change"]
    assert [event["message"] for event in changes] == [
        "profiling is on, for =send",
        "the timings are cleared",
        "the job is to stop",
    ]
    for event in changes:
        assert event["user"] == f"{getpass.getuser()}@{socket.gethostname()}"
        assert event["address"].startswith("127.0.0.1:")

    files = [job.folder / f"{name}.json" for name in ("connect", "agent", "viewer")]
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    tokens = {json.loads(file.read_text())["token"] for file in files}
    written = "".join(p.output for p in job.processes) + (job.folder / "state.db").read_text(
        "latin-1"
    )
    assert len(tokens) == 3
    assert not any(token in written for token in tokens)


def test_credentials_made_in_advance_need_no_shared_folder_and_are_only_read(job):
    secret = job.directory / "secret"
    make = f"muster credentials --address 127.0.0.2:{free_port()} -o {secret}"
    job.run(make)
    before = {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in [*secret.iterdir()]}
    folder_time = secret.stat().st_mtime_ns
    assert "exists" in job.run(make, status=1).stderr

    agent = job.start(f"muster-worker --job host --credentials {only(job, 'agent', secret)}")
    daemon = job.start(f"musterd --job daemon --world 1 --credentials {secret}")
    job.ask(f"status --wait --credentials {only(job, 'viewer', secret)}")
    job.ask("stop", env={"MUSTER_CREDENTIALS": str(secret)})
    assert (agent.finish(), daemon.finish()) == (0, 0)
    job.run(f"muster run -n 1 --steps 1 --credentials {secret}")

    assert before == {
        file: (file.read_bytes(), file.stat().st_mtime_ns) for file in secret.iterdir()
    }
    assert secret.stat().st_mtime_ns == folder_time
    assert not (job.directory / "daemon" / "tls.key").exists()
    assert "neither" in job.run("muster status --job none --credentials .", status=1).stderr
    assert "HOST:PORT" in job.run("muster credentials --address n1 -o x", status=2).stderr


@pytest.fixture
def issue(job):
    """Makes NAME.crt and NAME.key."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is missing")

    def make(name, host=None, by=None):
        line = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc "
            f"-subj /CN={name} -keyout {name}.key -out {name}.crt"
        )
        if by:
            line += f" -CA {by}.crt -CAkey {by}.key -addext subjectAltName={host}"
        job.run(line)

    return make


@pytest.mark.parametrize(
    ("host", "name"), [("127.0.0.2", "IP:127.0.0.2"), ("localhost", "DNS:localhost")]
)
def test_a_certificate_of_ones_own_is_used_and_verified(job, issue, host, name):
    issue("ca")
    issue("other")
    issue("own", name, by="ca")
    listen = "127.0.0.1" if host == "localhost" else host
    where = f"--listen {listen}:0 --advertise {host}:0"
    for flags, cause in {
        f"{where} --tls-key own.key": "--tls-ca",
        f"{where} --tls-key other.key --tls-ca ca.crt": "not the certificate's",
        f"{where} --tls-key own.crt --tls-ca ca.crt": "PEM",
        "--listen 127.0.0.3:0 --tls-key own.key --tls-ca ca.crt": "mismatch",
    }.items():
        assert cause in job.run(f"musterd --world 1 --tls-cert own.crt {flags}", status=2).stderr

    job.start_cluster(f"{where} --tls-cert own.crt --tls-key own.key --tls-ca ca.crt", ["n1"], 1)
    info = job.connect_info()
    assert info["certificate"] == (job.directory / "ca.crt").read_text()
    (job.directory / "copy").mkdir()
    for change in (
        {"certificate": (job.directory / "other.crt").read_text()},
        {"server_name": "n9"},
    ):
        (job.directory / "copy" / "connect.json").write_text(json.dumps(info | change))
        job.run("muster status --job copy", status=1)
    job.ask("stop")


def test_an_operator_takes_no_lesser_role_from_a_daemon_that_is_starting(job):
    job.start("musterd --world 1")
    wait_for((job.folder / "connect.json").exists)
    (job.folder / "connect.json").unlink()
    assert "no daemon and no job" in job.run("muster stop", status=1).stderr
