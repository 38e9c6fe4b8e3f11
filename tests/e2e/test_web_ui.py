"""The live page, in headless Chromium."""

import contextlib
import json
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import BUILD, ROOT, descendants, wait_for
from web import CHROMIUM, Browser, Site

HTTP = "--http 127.0.0.1:0"
MARKUP = "<img/src=x/onerror=alert(1)>&amp;\"'\\"
JOBS = ROOT / "tests" / "python" / "jobs"
CULPRIT_RED = [0xD7, 0x26, 0x2F]


@pytest.fixture
def browser(job):
    if not CHROMIUM:
        pytest.skip("chromium-headless-shell is missing")
    browser = Browser(job.directory)
    yield browser
    browser.close()


def point_of(browser, colour):
    """The first point of the map that has the colour."""
    search = f"""{{
      const pixels = it.getContext('2d').getImageData(0, 0, it.width, it.height).data;
      for (let i = 0; i < pixels.length; i += 4) {{
        const matches = {colour}.every((part, j) => pixels[i + j] === part);
        if (matches) return [(i / 4) % it.width + 0.5, Math.floor(i / 4 / it.width) + 0.5];
      }}
    }}"""
    return browser.on("#map", search)


def test_it_names_a_late_rank_and_an_absent_one_and_shows_names_as_text(job, browser):
    worker = ("--", BUILD / "libexec" / "muster-demo", "tp", "dp")
    daemon, _ = job.start_cluster(f"--tp 2 {HTTP}", ("n1", MARKUP), agent=worker)
    site = Site(job.folder)
    browser.open(site.url)
    assert browser.text("main") == ""
    browser.fill("#token", "a guess")
    browser.click("#sign-in button")
    browser.wait_for_text("#trouble", "wrong token")
    browser.fill("#token", site.token("viewer"))
    browser.click("#sign-in button")
    browser.wait_for_text("#verdict", "HEALTHY")
    browser.wait_for_text("#legend", "running: 4")
    assert browser.on("#profile-on", "it.matches(':disabled')")

    job.plant("late 1 0 100")
    browser.fill("#colour-by", "lateness")
    browser.wait_for_text("#lateness", f"late: rank 1 ({MARKUP}, tp=1 dp=0")
    browser.click("#break-down")
    browser.wait_for_text("#findings", f"Rank 1 (host {MARKUP}) computes")
    assert "waiting" in browser.text("#parts-legend")
    assert "to 0 s" not in browser.text("#heat-note")
    browser.fill("#heat-part", "data")
    browser.wait_for_text("#heat-note", "from 0 s to 0 s")
    sliver = {"width": 20, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.call("Emulation.setDeviceMetricsOverride", **sliver)
    browser.fill("#heat-part", "compute")  # It is drawn with no room even for the axes' labels.
    wait_for(lambda: "to 0 s" not in browser.text("#heat-note"))
    browser.call("Emulation.setDeviceMetricsOverride", **sliver | {"width": 1200})

    job.plant("absent 0 0 0")
    browser.fill("#colour-by", "state")
    browser.wait_for_text("#legend", "culprit: 1")
    assert "waits for the culprit: 3" in browser.text("#legend")
    assert browser.text("#verdict") == "ABSENT"
    assert f"rank 0 (host {MARKUP}," in browser.text("#message")
    for grouping in ("host", "tp"):
        browser.fill("#group-by", grouping)
        browser.click("#map", point_of(browser, CULPRIT_RED))
        browser.wait_for_text("#picked", f"rank 0 ({MARKUP}, tp=0 dp=0")
        browser.fill("#find", "3")
        browser.wait_for_text("#picked", "rank 3 (n1, tp=1 dp=1")
    assert MARKUP in browser.text("#events")
    assert browser.evaluate("document.images.length") == 0

    daemon.kill()
    browser.wait_for_text("#trouble", "No answer from the daemon since")
    assert browser.text("#verdict") == "ABSENT"
    assert browser.errors() == []
    asked = [sent["request"]["url"] for sent in browser.reported("Network.requestWillBeSent")]
    assert all(url.startswith((site.url, "data:")) for url in asked)


def test_an_operator_switches_profiling_and_sees_curves_timings_and_experts(job, browser):
    job.start(f"nice muster run -n 2 --ep 2 --spare-experts 1 {HTTP}")
    site = Site(job.folder)
    browser.open(f"{site.url}#token={site.token('operator')}")
    browser.wait_for_text("#summary", "loss")
    assert browser.evaluate("location.href") == site.url
    wait_for(lambda: browser.on("#loss", "it.ariaLabel?.includes('over step')"))
    assert "over step" in browser.on("#step-time", "it.ariaLabel")
    layer = wait_for(lambda: job.ask("experts")["layers"])[0]
    browser.wait_for_text("#experts", layer["name"])
    browser.wait_for_text("#experts", " \u2192 1.")  # The imbalance after lending.

    browser.fill("#where", "pp=7")
    browser.click("#profile-on")
    browser.wait_for_text("#receipt", "pp")
    for field, value in {"#where": "", "#ops": "ep_dispatch", "#user": MARKUP}.items():
        browser.fill(field, value)
    browser.click("#profile-on")
    browser.wait_for_text("#timings", "ep_dispatch")
    browser.wait_for_text("#events", f"{MARKUP} from 127.0.0.1:")
    assert job.ask("events")["events"][-1]["user"] == MARKUP
    browser.click("#profile-off")
    browser.wait_for_text("#selection", "profiling is off")
    assert not job.ask("profile show")["enabled"]
    assert browser.errors() == []


def blame_in(site):
    """The metrics that name a rank, a host or a cause."""
    names = ("muster_culprit_info", "muster_suspect_host_info", "muster_cause")
    return {each for each, value in site.metrics().items() if value and each.startswith(names)}


@pytest.fixture
def troubled(job, browser):
    """The site of troubled.py, which starts once more when there is a file called "again"."""
    launch = f"{sys.executable} {JOBS}/fork_ranks.py 2 {JOBS}/troubled.py torch._dynamo"
    line = f"{launch}; until [ -e again ]; do sleep 0.05; done; {launch}"
    job.env["GLOO_SOCKET_IFNAME"] = "lo"
    launcher = job.start(f"muster exec --host n1 {HTTP} -- sh -c", line)
    site = Site(job.folder)
    browser.open(f"{site.url}#token={site.token('operator')}")
    job.wait_for_step(10)
    yield site
    for pid in descendants(launcher.pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def test_it_shows_stacks_causes_and_incidents_but_no_secret(job, browser, troubled):
    frame = "data/<img src=x>.py"
    culprit = 'muster_culprit_info{rank="1",host="n1"}'
    job.plant("hang")
    browser.wait_for_text("#stacks", "Stack of rank 1")
    assert browser.text("#stacks li").startswith(frame)
    assert "Hosts to avoid\nn1" in browser.text("#facts")
    wait_for(lambda: blame_in(troubled) == {culprit, 'muster_suspect_host_info{host="n1"}'})
    browser.wait_for_text("#events", "the stack of rank 1")
    assert browser.text("#events").count(frame) == 1
    step = job.ask("why")["step"]

    job.plant(None)
    browser.wait_for_text("#incidents", "passed")
    browser.wait_for_text("#step-time-note", f"step {step:,} (")
    browser.wait_for_text("#verdict", "HEALTHY")
    assert browser.text("#stacks") == ""

    job.plant("raise")
    browser.wait_for_text("#verdict", "DEAD")
    browser.wait_for_text("#facts", "Exception on rank 1: <b>BadBatch at ")
    assert "Hosts to avoid\nnone" in browser.text("#facts")
    wait_for(lambda: blame_in(troubled) == {culprit, 'muster_cause{kind="exception"}'})
    why = job.ask("why")
    assert "swordfish" in why["cause"]["text"]
    last = why["incidents"][-1]["number"]
    assert troubled.metrics()["muster_incidents_total"] == last
    for path in ("/metrics", "/api/health", "/api/events", f"/api/incident?number={last}"):
        answer = troubled.ask(path, "operator")
        assert (answer.status, "swordfish" in answer.text) == (200, False), path

    job.plant(None)
    (job.directory / "again").touch()
    wait_for(lambda: job.ask("status")["generation"] == 2)
    job.wait_for_step(10)
    job.plant("stray")
    browser.wait_for_text("#facts", "rank 0: all_reduce\nrank 1: broadcast")
    browser.wait_for_text("#stacks", "in broadcast")
    assert "in all_reduce" in browser.text("#stacks")
    wait_for(lambda: blame_in(troubled) == set())

    browser.wait_for_text("#goodput-legend", "restart ")
    browser.wait_for_text("#costs", "<b>BadBatch")
    spent = troubled.metrics()
    assert spent['muster_time_spent_seconds{part="stall"}'] > 0
    assert 0 < spent["muster_goodput_ratio"] < 1
    assert "swordfish" not in troubled.ask("/api/goodput", "operator").text

    browser.click("#incident-1")
    browser.wait_for_text("#incident-stacks", frame)
    browser.click(f"#incident-{last}")
    browser.wait_for_text("#incident-facts", "<b>BadBatch")
    assert browser.text("#verdict") == "MISMATCH"
    assert browser.evaluate("document.querySelectorAll('img, b').length") == 0
    assert browser.errors() == []


def test_it_shows_where_a_nan_began(job, browser, troubled):
    job.plant("nan")
    browser.wait_for_text("#verdict", "NaN")
    step = job.ask("why")["step"]
    browser.wait_for_text("#loss-note", f"at step {step:,}, on rank 1.")
    browser.wait_for_text("#summary", "loss NaN")
    browser.wait_for_text("#legend", "where the NaN began: 1")
    job.plant(None)
    browser.wait_for_text("#loss-note", "It is finite again.")
    assert browser.errors() == []


def test_numbers_and_scales_are_readable(job, browser):
    job.start(f"musterd --world 1 {HTTP}")
    browser.open(Site(job.folder).url)

    def call(module, expression):
        return browser.evaluate(f"import('./{module}.js').then((it) => it.{expression})")

    for expression, text in {
        "duration(0.0004)": "400 ns",
        "duration(16)": "16.0 ms",
        "duration(999.7)": "1.00 s",
        "duration(119700)": "2 min 0 s",
        "duration(7190000)": "2 h 0 min",
        "bandwidth(21100)": "21.1 kB/s",
        "rounded(12345.6, 4)": "12,350",
        "rounded(3e-7)": "3.00e-7",
    }.items():
        assert call("format", expression) == text

    for expression, labels in {
        f"timeScale({[9000] + [21, 29] * 50})": "0 ms|10 ms|20 ms|30 ms",
        "timeScale([60000, 1400])": "0.0 s|0.5 s|1.0 s|1.5 s",
        f"timeScale({[20, 20, 20, 20, 300] * 20})": "0 ms|100 ms|200 ms|300 ms",
        "lossScale([11, 7, 5, 4, 3.5, 3.2, 3.1, 3])": "2|4|6|8|10|12",
        "lossScale([2.01, 2.02, 2.04, 2.03, 2.02, 1e30])": "2.01|2.02|2.03|2.04",
        "lossScale([1e-5, 3e-5, 2e-5])": "1.0e-5|1.5e-5|2.0e-5|2.5e-5|3.0e-5",
        "lossScale([2.5, 2.5])": "2.40|2.45|2.50|2.55|2.60",
        "lossScale([0])": "-1.0|-0.5|0.0|0.5|1.0",
    }.items():
        assert call("scales", f"{expression}.ticks.map((tick) => tick.label).join('|')") == labels


def test_one_rank_of_16384_is_found_and_another_site_gets_nothing(job, browser):
    job.start(f"musterd --world 16384 --tp 8 --pp 8 --ep 8 {HTTP}")
    site = Site(job.folder)
    agents = job.start(f"{BUILD}/bench/simulated_agents {job.folder} 256 64 200")
    browser.open(f"{site.url}#token={site.token('operator')}")
    browser.wait_for_text("#legend", "running: 16,384")
    job.wait_for_step(1)
    agents.send_signal(signal.SIGUSR1)
    browser.wait_for_text("#legend", "waits for the culprit: 16,383")
    browser.click("#map", point_of(browser, CULPRIT_RED))
    browser.wait_for_text("#picked", "rank 0 (simulated0, tp=0")

    agents.kill()  # Now every rank is a culprit, and every host is one to avoid.
    browser.wait_for_text("#facts", "and 240 more")
    assert len(site.ask("/api/health").text) < 16384 + 8000
    assert len(site.ask("/api/incident?number=1").text) < 4000
    series = wait_for(lambda: (each := site.metrics())["muster_culprits"] == 16384 and each)
    assert series["muster_suspect_hosts"] == 256
    assert sum(name.startswith("muster_suspect_host_info") for name in series) == 64
    assert sum(name.startswith("muster_culprit_info") for name in series) == 16

    browser.open(site.url.replace("127.0.0.1", "rebound.test"))
    assert "use localhost" in browser.text("body")

    class Blank(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        browser.open(f"http://127.0.0.1:{other.server_port}/")
        other.shutdown()
    request = {
        "method": "POST",
        "headers": {"Authorization": f"Bearer {site.token('operator')}"},
        "body": '{"selection": {"enabled": true}}',
    }
    for mode in ("cors", "no-cors"):
        attempt = f"fetch('{site.url}api/profiling', {json.dumps(request | {'mode': mode})})"
        assert browser.evaluate(f"{attempt}.then(() => 'answered', () => 'failed')") == "failed"
    assert not job.ask("profile show")["enabled"]
