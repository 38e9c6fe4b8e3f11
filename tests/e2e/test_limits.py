"""Large jobs, and callers that ask too much or read too little."""

import csv
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from harness import BUILD, wait_for


class Caller:
    """A gRPC client with a connection of its own, which sends and gets raw messages."""

    def __init__(self, job, role="connect"):
        info = json.loads((job.folder / f"{role}.json").read_text())
        options = {"use_local_subchannel_pool": 1, "http2.bdp_probe": 0, "enable_http_proxy": 0}
        self.channel = grpc.insecure_channel(
            info["address"], [(f"grpc.{name}", value) for name, value in options.items()]
        )
        self.metadata = [("authorization", f"Bearer {info['token']}")]

    def stream(self, method, request=b""):
        call = self.channel.unary_stream(f"/muster.v1.JobService/{method}")
        return call(request, metadata=self.metadata, timeout=300)

    def outcome(self, method, request=b""):
        try:
            list(self.stream(method, request))
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"
        return "OK"


def start_daemon(job, line="musterd --world 1", *extra):
    daemon = job.start(line, *extra)
    wait_for(lambda: "began a job" in daemon.output)
    return daemon


def test_100000_ranks_pass_in_pieces_and_a_stuck_reader_holds_up_nobody(job):
    start_daemon(job, "musterd --world 100000 --tp 8 --profile ep_combine")
    agents = job.start(BUILD / "bench" / "simulated_agents", job.folder, 100, 1000, 2000)
    job.ask("status --wait")
    job.wait_for_step(job.ask("status")["step"] + 1)
    callers = [Caller(job, "viewer") for _ in range(4)]
    stuck = []
    for caller in callers:
        stuck.append(caller.stream("ListRanks"))
        next(stuck[-1])
    job.run("muster profile off --wait")
    agents.kill()  # They would take the CPU from the rest.

    with pytest.raises(grpc.RpcError, match="CANCELLED"):
        list(stuck[0])
    sizes = [len(piece) for piece in stuck[-1]]
    assert max(sizes) < 1e6 < 8e6 < sum(sizes)
    # The CLI takes no message over gRPC's 4 MB.
    topology = job.ask("topology")
    assert (len(topology["hosts"]), len(topology["groups"]["tp"])) == (100, 12500)
    rows = csv.DictReader(job.run("muster timings --by rank --csv").stdout.splitlines())
    assert [int(row["rank"]) for row in rows] == list(range(100000))


def test_too_many_changes_or_too_long_a_message_are_refused(job):
    start_daemon(job)
    caller = Caller(job)
    assert caller.outcome("ListRanks", bytes(5 << 20)).startswith("RESOURCE_EXHAUSTED")
    assert "4096 bytes" in job.run("muster ranks --where", "tp=0," * 1000, status=2).stderr
    calls = (caller.outcome("ResetTimings") for _ in range(2000))
    assert "RESOURCE_EXHAUSTED: too many changes" in next(each for each in calls if each != "OK")
    assert len(job.ask("events")["events"]) >= 100
    assert job.ask("stop")["state"] == "finished"


def test_a_change_that_was_meant_for_another_job_is_refused(job):
    start_daemon(job)
    caller = Caller(job)
    for method, field in (("Stop", 1), ("ResetTimings", 1), ("SetProfiling", 2)):
        request = bytes([field << 3 | 2, 5]) + b"other"
        assert caller.outcome(method, request).startswith("ABORTED: a new job")
    assert (job.ask("status")["state"], job.ask("events")["events"]) == ("waiting", [])


def test_a_question_that_a_leaving_daemon_cancels_is_answered_from_the_folder(job):
    job.run("muster run -n 1 -- false", status=1)
    calls = []

    def answer(_request, context):
        calls.append(context)
        if len(calls) > 1:
            context.abort(grpc.StatusCode.CANCELLED, "")
        return b""

    handler = grpc.unary_unary_rpc_method_handler(answer)
    server = grpc.server(ThreadPoolExecutor(1))
    methods = dict.fromkeys(("GetStatus", "GetDiagnosis"), handler)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("muster.v1.JobService", methods)]
    )
    info = job.connect_info() | {"address": f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"}
    (job.folder / "connect.json").write_text(json.dumps(info))
    server.start()
    assert job.ask("why")["verdict"] == "dead"
    assert len(calls) == 3
    server.stop(None)


def test_connections_with_no_token_cannot_use_up_the_daemons_files(job):
    daemon = start_daemon(job, "sh -c", "ulimit -n 100; exec musterd --world 1")
    caller = Caller(job)
    assert caller.outcome("GetStatus") == "OK"
    host, port = job.connect_info()["address"].split(":")
    crowd = [socket.create_connection((host, int(port))) for _ in range(150)]
    wait_for(lambda: "the limit of 100 open files" in daemon.output)
    assert caller.outcome("ResetTimings") == "OK"
    for connection in crowd:
        connection.close()
    job.run("muster-worker -- true")
