"""Puts the Rust programs and the fio engine in the wheel, and tags it for this platform.

An editable install builds nothing: `make build` does that. $PENSTOCK_PROGRAMS names a folder of
programs that are built already.
"""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PROGRAMS = ("penstockd", "penstock-perf")
_ENGINE = "libpenstock_fio.so"
# What to run to find a need met, and the Debian package that meets it.
_NEEDS = {
    "a C compiler": (["cc", "--version"], "build-essential"),
    "make": (["make", "--version"], "make"),
    "pkg-config": (["pkg-config", "--version"], "pkg-config"),
    "DPDK 22.11 or later": (["pkg-config", "--atleast-version=22.11", "libdpdk"], "libdpdk-dev"),
    "libaio": (["cc", "-E", "-include", "libaio.h", "-xc", os.devnull], "libaio-dev"),
    "rdma-core": (["pkg-config", "librdmacm"], "librdmacm-dev"),
}


class ProgramsHook(BuildHookInterface):  # type: ignore[type-arg]
    """hatchling finds this class by its base."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        given = os.environ.get("PENSTOCK_PROGRAMS")
        with_engine = Path(given, _ENGINE).exists() if given else _can_get_fio_headers()
        built = Path(given) if given else _build(Path(self.root), with_engine=with_engine)
        # It lasts as long as the hook, which outlives the packing.
        self._stripped = tempfile.TemporaryDirectory()
        for name in _PROGRAMS:
            build_data["shared_scripts"][self._strip(built / name)] = name
        if with_engine:
            # From bin/, this is the same relative path as in the Debian package.
            build_data["shared_data"][self._strip(built / _ENGINE)] = f"lib/penstock/{_ENGINE}"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")

    def _strip(self, file: Path) -> str:
        copy = Path(self._stripped.name, file.name)
        _run(["strip", "-o", copy, file], f"cannot pack {file}")
        return str(copy)


def _can_get_fio_headers() -> bool:
    """A host without apt still gets the programs, which do not need fio."""
    return bool(shutil.which("apt-get") or os.environ.keys() & {"FIO_SRC", "FIO_HEADERS"})


def _build(source: Path, *, with_engine: bool) -> Path:
    """Build the programs, and return their folder."""
    _check_needs()
    if "LIBVHOST_USER_SRC" not in os.environ:
        _run(
            ["make", "-C", source, "build/libvhost-user"],
            "cannot fetch libvhost-user; set QEMU_SRC to a source tree of QEMU 7.2 or later",
        )
    if with_engine and "FIO_HEADERS" not in os.environ:
        _run(
            ["make", "-C", source, "build/fio-headers"],
            "cannot fetch fio's headers; set FIO_SRC to the source tree of this host's fio",
        )
    target = Path(os.environ.get("CARGO_TARGET_DIR") or source / "build/cargo").absolute()
    command: list[str | Path] = ["cargo", "build", "--release", "--locked", "--target-dir", target]
    command += [f"--package={name}" for name in _PROGRAMS]
    command += ["--package=fio-engine"] if with_engine else []
    _run(command, "cargo failed; its messages are above", cwd=source / "vhost")
    return target / "release"


def _check_needs() -> None:
    problems = []
    if not _succeeds(["cargo", "--version"]):
        problems.append("cargo is missing; install Rust with rustup")
    problems += [
        f"{need} is missing; sudo apt-get install {package}"
        for need, (probe, package) in _NEEDS.items()
        if not _succeeds(probe)
    ]
    if problems:
        _fail("cannot build penstockd:\n  " + "\n  ".join(problems))


def _succeeds(command: list[str]) -> bool:
    found = shutil.which(command[0])
    return bool(found) and not subprocess.run(command, capture_output=True).returncode


def _run(command: list[str | Path], failure: str, cwd: Path | None = None) -> None:
    try:
        subprocess.run(command, cwd=cwd, check=True)
    except OSError as error:
        _fail(f"{failure} ({command[0]}: {error.strerror})")
    except subprocess.CalledProcessError:
        _fail(failure)


def _fail(message: str) -> NoReturn:
    # pip shows this without a traceback.
    raise SystemExit(f"penstock: {message}")
