"""The source tree is as its manual says."""

import re
from pathlib import Path

import pytest
from harness import ROOT

API = ("common/include/", "worker/include/")
CONTROL_PLANE_LIBRARIES = ("absl/", "google/protobuf/", "grpc/", "grpcpp/")
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/**/*.md")]


def read_rules():
    table = (ROOT / "docs" / "architecture.md").read_text()
    return {
        folder: [*re.findall("`(.+?)`", uses), *(API if "API" in uses else ())]
        for folder, uses in re.findall(r"^\| `(\S+/)` \|.*\|(.*)\|$", table, re.MULTILINE)
    }


RULES = read_rules()


def owner_of(path):
    return max((folder for folder in RULES if path.startswith(folder)), key=len, default=path)


def place_of(header):
    """Its path in the tree, or None if anyone may use it."""
    if header.endswith(".pb.h") or header.startswith(CONTROL_PLANE_LIBRARIES):
        return f"proto/{header}"
    return next((top + header for top in ("", *API) if (ROOT / top / header).is_file()), None)


def may_include(file, header):
    if (place := place_of(header)) is None or owner_of(place) == owner_of(file):
        return True
    return any(
        place.startswith(allowed) and owner_of(allowed) == owner_of(place)
        for allowed in RULES[owner_of(file)]
    )


def test_folders_use_only_what_the_architecture_allows():
    tops = {path.name + "/" for path in ROOT.iterdir() if any(path.glob("CMakeLists.txt"))}
    assert tops - {"bench/", "tests/"} <= set(RULES)
    includes = [
        (str(file.relative_to(ROOT)), header)
        for top in tops & set(RULES)
        for file in (ROOT / top).rglob("*")
        if file.suffix in (".cc", ".h", ".cu", ".cuh")
        for header in re.findall(r'^#include ["<](.+?)[">]', file.read_text(), re.MULTILINE)
    ]
    assert len(includes) > 1000
    assert [pair for pair in includes if not may_include(*pair)] == []


@pytest.mark.parametrize(
    ("file", "header"),
    [
        ("common/text.cc", "kernels/counts.h"),
        ("worker/ep/plan.cc", "absl/status/status.h"),
        ("worker/ep/plan.cc", "muster/v1/agent.pb.h"),
        ("worker/ep/plan.cc", "worker/agent/agent.h"),
        ("worker/agent/agent.cc", "muster/session.h"),
        ("worker/trainer/model.cc", "worker/ep/plan.h"),
        ("client/client.cc", "server/daemon.h"),
        ("server/daemon.cc", "tests/matchers.h"),
    ],
)
def test_a_forbidden_use_would_be_seen(file, header):
    assert not may_include(file, header)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page: Path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((.*?)\)", PAGES[0].read_text().partition("## Documentation")[2]))
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= listed


def test_the_package_has_the_programs_version(job):
    (version,) = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)
    for program in ("muster", "musterd", "muster-worker"):
        assert job.run(f"{program} --version").stdout == f"{program} {version}\n"
