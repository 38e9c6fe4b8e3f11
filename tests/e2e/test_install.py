"""The installed tree, and what a build says that cannot begin. tests/deploy has the packages."""

from harness import BUILD, ROOT


def test_an_installed_tree_can_be_moved_and_serves_a_cmake_project(job):
    job.run(f"cmake --install {BUILD} --prefix", job.directory / "first")
    tree = (job.directory / "first").rename(job.directory / "moved")
    consumer = ROOT / "tests" / "e2e" / "consumer"
    job.run(f"cmake -S {consumer} -B build -G Ninja -DCMAKE_PREFIX_PATH={tree}")
    job.run("cmake --build build")
    for program in ("build/trainer", "moved/libexec/muster-trainer"):
        assert f"=> {tree}/" in job.run(f"ldd {program}").stdout

    job.run("moved/bin/muster run -n 2 --ep 2 --observe -- build/trainer")
    assert job.ask("status")["state"] == "finished"
    job.run("moved/bin/muster run -n 2 --ep 2 --steps 3")
    assert job.ask("status")["step"] == 3


def test_all_missing_dependencies_are_named_in_one_command(job):
    hide_headers = "-DCMAKE_FIND_ROOT_PATH=/nowhere -DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"
    line = f"cmake -S {ROOT} -B build {hide_headers}"
    command = job.run(line, status=1).stderr.partition("apt-get install")[2].splitlines()[0].split()
    assert {"libgloo-dev", "libgrpc++-dev", "zlib1g-dev"} <= set(command)
    assert "protobuf-compiler" not in command
    assert "libgrpc" not in job.run(line, "-DMUSTER_PROGRAMS=OFF", status=1).stderr
