"""Packing and unpacking the GPU bundle, with a small tree in place of the wheels."""

import os
import random
import sys

import pytest

from specdial.errors import SpecdialError
from specdial.tools.gpucheck.plan import ALGORITHM, Flags, Plan
from specdial_dev.bundle import command, machine, pack, unpack


@pytest.fixture
def archive(tmp_path, monkeypatch):
    def gather(site):
        (site / "bin").mkdir(parents=True)
        (site / "bin" / "ninja").write_bytes(random.Random(0).randbytes(2**17))
        (site / "bin" / "ninja").chmod(0o755)

    monkeypatch.setattr(pack, "_gather", gather)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = tmp_path / "dist" / "bundle.pyz"
    pack.pack(path)
    return path


@pytest.fixture
def start(archive, monkeypatch):
    """The archive's `__main__`. Returns the command that would follow, and its variables."""

    def run(*flags, python="12"):
        started = []
        monkeypatch.setattr(unpack.platform, "python_version_tuple", lambda: ("3", python, "0"))
        monkeypatch.setattr(unpack.platform, "machine", lambda: "x86_64")
        monkeypatch.setattr(os, "execve", lambda _, *rest: started.extend(rest))
        monkeypatch.setattr(sys, "argv", [str(archive), *flags])
        unpack.main()
        return started

    return run


def test_the_archive_unpacks_once_and_runs_its_own_files(start, tmp_path, capsys):
    words, variables = start("--pairs", "2")
    (site,) = (tmp_path / "cache" / "specdial").iterdir()
    assert words == [sys.executable, "-m", "specdial_dev.bundle.command", "--pairs", "2"]
    assert variables["PYTHONPATH"].split(os.pathsep)[0] == str(site)
    assert (site / "bin" / "ninja").read_bytes() == random.Random(0).randbytes(2**17)
    assert os.access(site / "bin" / "ninja", os.X_OK)
    start()
    assert capsys.readouterr().out.count("Unpacking") == 1


def test_an_archive_over_the_limit_is_refused_and_the_old_one_stays(archive, monkeypatch):
    assert pack.LARGEST_MIB == 45
    before = archive.read_bytes()
    monkeypatch.setattr(pack, "LARGEST_MIB", 0.1)
    with pytest.raises(SpecdialError, match=r"would be 0\.1 MiB, and must stay under 0\.1"):
        pack.pack(archive)
    assert list(archive.parent.iterdir()) == [archive]
    assert archive.read_bytes() == before


def test_a_folder_is_no_name_for_an_archive(tmp_path):
    with pytest.raises(SpecdialError, match="is a folder"):
        pack.pack(tmp_path)


@pytest.mark.parametrize("place", [0.01, 0.1, 0.5, 0.98])
def test_a_damaged_archive_is_refused_and_leaves_nothing(archive, start, tmp_path, place):
    content = bytearray(archive.read_bytes())
    content[2000 + int(place * 2**17)] ^= 1
    archive.write_bytes(content)
    with pytest.raises(SystemExit, match="The archive is damaged"):
        start()
    assert not list((tmp_path / "cache").glob("*/*"))


def test_another_python_is_refused(start):
    with pytest.raises(SystemExit, match=r"for Python 3\.12 on Linux x86_64, not Python 3\.11"):
        start(python="11")


def test_a_cache_that_cannot_be_written_names_the_variable(start, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(SystemExit, match="Set XDG_CACHE_HOME"):
        start()


def test_on_a_gpu_it_times_a_large_model_on_triton():
    args = command.parse(["--sampling-backend", "mine"])
    assert (args.shape, args.backend, args.batch_sizes) == ("llama-8b", ["triton"], [1, 4, 16, 64])
    assert args.server_flags[-2:] == ["--sampling-backend", "mine"]
    assert command.parse(["--device", "cpu"]).shape is None


@pytest.mark.parametrize(
    ("words", "algorithms"),
    [
        ("", ["EAGLE3", "DFLASH"]),
        ("--dry-run", ["EAGLE3"]),
        ("--shape tiny --tp 4", ["EAGLE3", "DFLASH"]),
        ("--tp 8", ["EAGLE3"]),
        ("--speculative-num-steps 5", ["EAGLE3"]),
        ("--shape tiny --speculative-algorithm NGRAM", ["NGRAM"]),
        ("--target mine", ["NEXTN"]),
        ("--device cpu", ["EAGLE3", "NEXTN", "DFLASH"]),
    ],
)
def test_dflash_follows_the_first_launch_unless_the_flags_are_for_another(words, algorithms):
    plan = Plan(command.parse(words.split()), "1.0.1")
    assert [launch.algorithm for launch in plan.launches] == algorithms
    for launch in plan.launches:
        flags = Flags([str(word) for word in plan.speculative_flags(launch, None)])
        assert flags.value(ALGORITHM) == launch.algorithm


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--backend flashinfer", "only the triton backend"),
        ("--attention-backend fa3", "only the triton backend"),
        ("--dry-run --device cpu", "Remove --device cpu"),
    ],
)
def test_what_the_bundle_cannot_run_is_refused(words, message):
    with pytest.raises(SpecdialError, match=message):
        command.parse(words.split())


def test_what_the_machine_lacks_is_named(monkeypatch, tmp_path):
    versions = {"torch": "2.11.0+cu130", "triton": "3.7.0"}
    monkeypatch.setattr(machine, "_version", versions.get)
    with pytest.raises(SpecdialError, match="lacks transformers"):
        machine.packages()
    versions["transformers"] = "5.17.0"
    assert "cu130, triton 3.7.0 (rehearsed with 3.6.0), " in machine.packages()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SpecdialError, match=f"{tmp_path}/bin/nvcc"):
        machine.find_compilers()


def test_what_triton_lacks_for_its_launchers_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(machine.sysconfig, "get_path", lambda *_: tmp_path / "include")
    monkeypatch.setenv("CPATH", str(tmp_path))
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    with pytest.raises(SpecdialError, match="Set CC"):
        machine.find_triton_tools()
    (tmp_path / "cc").touch(0o755)
    with pytest.raises(SpecdialError, match=r"include/Python\.h"):
        machine.find_triton_tools()
    (tmp_path / "Python.h").touch()
    machine.find_triton_tools()
