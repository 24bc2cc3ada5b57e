"""specdial as operators get it: from a wheel or a git URL, with no clone on the path."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version

from specdial.errors import SpecdialError
from specdial.operating.client import greedy
from specdial.patching.series import shipped
from specdial.tools.server import CPU_ENVIRONMENT, CPU_FLAGS, Server
from specdial.version import RELEASE
from support import REPO, trees
from support.runs import prompts

pytestmark = pytest.mark.once

LAST_OF_0_1 = "f2267fc"


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def version_of(programs):
    return call(programs / "specdial", "--version", cwd=programs).split()[1]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree, committed, so that the test also holds before a commit."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("overlay", "patches"):
        shutil.copytree(REPO / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPO / name, folder)
    trees.commit(folder)
    return folder


def operator_environment(folder):
    """An unpatched SGLang, and its dependencies. No .pth file of the test environment is read."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    trees.pristine(site, whole=True)
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    linked = folder / "libraries"
    linked.mkdir()
    for entry in (entry for library in libraries for entry in Path(library).iterdir()):
        if "specdial" not in entry.name and not (linked / entry.name).exists():
            (linked / entry.name).symlink_to(entry)
    (site / "libraries.pth").write_text(f"{linked}\n")
    return folder / "bin"


def test_the_dockerfiles_install_steps_without_docker(clone, tmp_path, monkeypatch):
    """As in SGLang's image, the tree is a git checkout that is installed in editable mode."""
    monkeypatch.delenv("PYTHONPATH")
    programs = operator_environment(tmp_path / "venv")
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    checkout = tmp_path / "sgl-workspace" / "sglang"
    (checkout / "python").mkdir(parents=True)
    (site / "sglang").rename(checkout / "python" / "sglang")
    (site / "editable.pth").write_text(f"{checkout / 'python'}\n")
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")

    lines = (REPO / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    assert f"ARG SGLANG_RELEASE={shipped()[-1].release}" in lines
    sources = [line.split()[1:-1] for line in lines if line.startswith("COPY ")]
    assert {name for names in sources for name in names} == {p.name for p in clone.glob("[!.]*")}
    copied = shutil.copytree(clone, tmp_path / "opt", ignore=shutil.ignore_patterns(".git*"))
    for line in lines:
        if line.startswith("RUN "):
            call("sh", "-c", line[4:].replace("/opt/specdial", str(copied)), cwd=tmp_path)
    assert re.fullmatch(rf"{RELEASE}.*\bfiles[0-9a-f]{{7}}", version_of(programs))
    call(programs / "specdial", "apply-patches", "--check", "--source", checkout, cwd=tmp_path)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_install_patch_and_serve(tiny, clone, source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.chdir(tmp_path)
    programs = operator_environment(tmp_path / "venv")
    pip = [programs / "python", "-m", "pip"]
    requirement = f"git+file://{clone}"
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", clone, cwd=tmp_path)
        (requirement,) = tmp_path.glob("specdial-*.whl")
        patches = {f"specdial/{p.relative_to(REPO)}" for p in REPO.glob("patches/*/*")}
        packed = set(zipfile.ZipFile(requirement).namelist())
        assert patches <= packed
        assert not [name for name in packed if "specdial_dev" in name]
    installed = call(*pip, "install", requirement, cwd=tmp_path).strip().splitlines()[-1]
    assert installed.split()[2:] == [f"specdial-{version_of(programs)}"]
    assert version_of(programs).endswith(trees.git(clone, "rev-parse", "HEAD")[:7])
    assert str(tmp_path / "venv") in call(programs / "specdial", "apply-patches", cwd=tmp_path)
    call(programs / "specdial", "apply-patches", "--check", cwd=tmp_path)
    command = [programs / "specdial", "refresh-patches"]
    refreshed = subprocess.run(command, capture_output=True, text=True)
    assert (refreshed.returncode, "needs a clone" in refreshed.stderr) == (1, True)

    flags, variables = tiny.flags("chain")
    launch = ([*CPU_FLAGS, *flags], {**CPU_ENVIRONMENT, **variables})
    launcher = (programs / "python", "-m", "sglang.launch_server")
    with Server(*launch, launcher) as server:
        server.wait()
        server.generate(prompts(3), [greedy(count) for count in (20, 6, 6)])
        status = server.status()
    assert status["plain_steps"] >= 5
    assert status["speculating"]
    assert status["version"] == version_of(programs)

    if source == "wheel":
        (scheduler,) = tmp_path.glob("venv/lib/*/site-packages/sglang/srt/managers/scheduler.py")
        original = trees.pristine(tmp_path / "original") / "srt/managers/scheduler.py"
        original.replace(scheduler)
        with Server(*launch, launcher) as server, pytest.raises(SpecdialError) as refusal:
            server.wait()
        assert "will not run half-patched" in str(refusal.value)


def write_0_1(folder, clone):
    """A shallow clone or a copy lacks that commit, so there today's files get its version."""
    archive = folder.with_suffix(".tar")
    command = ["git", "archive", "--output", archive, LAST_OF_0_1]
    if subprocess.run(command, cwd=REPO, capture_output=True).returncode == 0:
        shutil.unpack_archive(archive, folder)
        return
    shutil.copytree(clone, folder, ignore=shutil.ignore_patterns(".git"))
    project = folder / "pyproject.toml"
    project.write_text(project.read_text().replace('"current()"', "\"'0.1.0'\""))


@pytest.mark.parametrize("source", ["git", "wheel"])
@pytest.mark.full
def test_an_upgrade_upgrades(clone, source, tmp_path, monkeypatch):
    """From 0.1.0 to these files, and on to a commit that nobody gave a version."""
    monkeypatch.delenv("PYTHONPATH")
    programs = operator_environment(tmp_path / "venv")
    (installed,) = tmp_path.glob("venv/lib/*/site-packages")
    pip, upstream = [programs / "python", "-m", "pip"], tmp_path / "upstream"

    def commit_and_upgrade():
        trees.commit(upstream)
        wanted = [f"git+file://{upstream}"]
        if source == "wheel":
            call(*pip, "wheel", "--no-deps", "--wheel-dir", "wheels", upstream, cwd=tmp_path)
            wanted = ["--no-index", "--find-links", "wheels", "specdial"]
        call(*pip, "install", "--upgrade", *wanted, cwd=tmp_path)
        call(programs / "specdial", "apply-patches", cwd=tmp_path)
        for name, there in (("overlay/specdial", "specdial"), ("patches", "specdial/patches")):
            for file in trees.git(upstream / name, "ls-files").splitlines():
                wanted = (upstream / name / file).read_bytes()
                assert (installed / there / file).read_bytes() == wanted
        return Version(version_of(programs))

    write_0_1(upstream, clone)
    first = commit_and_upgrade()
    trees.git(upstream, "rm", "-r", ".")
    shutil.copytree(clone, upstream, ignore=shutil.ignore_patterns(".git"), dirs_exist_ok=True)
    second = commit_and_upgrade()
    for name in trees.PATCHED:
        assert (installed / "sglang" / name).read_bytes() == (trees.INSTALLED / name).read_bytes()
    (upstream / "overlay/specdial/mend.py").write_text("MENDED = True\n")
    assert Version("0.1.0") == first < second < commit_and_upgrade()
