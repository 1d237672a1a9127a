"""The guest image: built by mmdebstrap from vm-images/guest, and cached by a hash of that recipe.

An image appears in the cache whole or not at all, and is never changed afterwards.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from penstock.errors import PenstockError
from penstock.util import paths, processes
from penstock.util.progress import Progress, silent

RECIPE = paths.DATA / "vm-images" / "guest"
ROOT_UUID = "70656e73-746f-436b-8000-726f6f746673"
_COMMAND_LINE = (
    f"root=UUID={ROOT_UUID} rw console=ttyS0 quiet systemd.show_status=1 panic=-1 "
    "net.ifnames=0 no_timer_check cryptomgr.notests memhp_default_state=online"
)
# The idle state that the image adds is for emulated guests only.
KERNEL_COMMAND_LINE = f"{_COMMAND_LINE} processor.nocst=1"
# Address randomisation makes TCG translate code again, and TCG has no speculation to mitigate.
EMULATED_COMMAND_LINE = f"{_COMMAND_LINE} norandmaps mitigations=off"
# Each wake-up costs an emulated guest half a millisecond, so dozens of idle guests would fill a
# core. These stop the kernel's periodic work: statistics, compaction and IPv6's housekeeping.
FEW_WAKE_UPS = (
    "psi=0 cgroup_disable=memory sysctl.vm.stat_interval=120 initcall_blacklist=kcompactd_init "
    "transparent_hugepage=never ipv6.disable=1"
)
# These drop checks from each system call, which a guest that runs nothing but fio does not need.
SHORT_SYSTEM_CALLS = "apparmor=0 audit=0 hardened_usercopy=off randomize_kstack_offset=off"
_EXCLUDED_PATHS = (
    "/usr/share/doc/*",
    "/usr/share/man/*",
    "/usr/share/locale/*",
    "/usr/share/i18n/*",
)
# The build needs these of the host's apt settings to reach the host's mirrors.
_APT_SETTINGS = ("Acquire::http", "Acquire::Check-Date", "Acquire::Check-Valid-Until")


@dataclass(frozen=True)
class Image:
    """A root file system with the kernel and initrd that boot it."""

    folder: Path

    @property
    def root(self) -> Path:
        return self.folder / "root.raw"

    @property
    def kernel(self) -> Path:
        return self.folder / "kernel"

    @property
    def initrd(self) -> Path:
        return self.folder / "initrd"

    def exists(self) -> bool:
        return all(file.exists() for file in (self.root, self.kernel, self.initrd))

    def share(self, folder: Path) -> "Image":
        """Link or copy the image to where QEMU can read it and a rebuild cannot disturb it."""
        folder.mkdir()
        folder.chmod(0o755)
        for file in (self.root, self.kernel, self.initrd):
            try:
                (folder / file.name).hardlink_to(file)
            except OSError:
                processes.run("cp", "--sparse=always", "--preserve=mode", file, folder)
        return Image(folder)


def cached() -> Image:
    """Where the image for the current recipe is, or will be once it is built."""
    # The guest's fio must be the host's version, so a new one needs a new image.
    digest = recipe_hash(RECIPE, processes.run("fio", "--version"))
    return Image(paths.cache_dir() / f"guest-{digest}")


def recipe_hash(recipe: Path, salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for file in sorted(recipe.rglob("*")):
        if file.is_file():
            digest.update(f"\0{file.relative_to(recipe)}\0".encode() + file.read_bytes())
    return digest.hexdigest()[:16]


def ensure(*, rebuild: bool = False, progress: Progress = silent) -> Image:
    """Return the cached image, building it first if need be."""
    image = cached()
    if image.exists() and not rebuild:
        return image
    progress("Building the guest image (once; a few minutes)")
    build_once(image.folder, _build, "build", done=lambda: image.exists() and not rebuild)
    return image


def build_once(
    folder: Path, build: Callable[[Path, Path], None], name: str, *, done: Callable[[], bool]
) -> None:
    """Fill a folder of the cache with `build(scratch, log)`, unless it is `done` by then.

    Builds with the same `name` take turns, and log to NAME.log.
    """
    cache = folder.parent
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if done():
            return
        scratch, log = cache / f"{name}ing", cache / f"{name}.log"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        log.unlink(missing_ok=True)
        try:
            build(scratch, log)
            shutil.rmtree(folder, ignore_errors=True)
            scratch.rename(folder)
        finally:
            with processes.uninterrupted():
                shutil.rmtree(scratch, ignore_errors=True)


def debian_sources() -> str:
    """apt lines for the guest: the host's Debian archives, or the file $PENSTOCK_APT_SOURCES."""
    if chosen := os.environ.get("PENSTOCK_APT_SOURCES"):
        return Path(chosen).read_text()
    fields = "$(ORIGIN)|$(LABEL)|$(REPO_URI)|$(RELEASE)"
    listing = processes.run(
        "apt-get", "indextargets", "--format", fields, "Identifier: Packages", "Component: main"
    )
    archives = (line.split("|") for line in listing.splitlines())
    lines = dict.fromkeys(
        f"deb {uri} {release} main\n"
        for origin, label, uri, release in archives
        if origin == "Debian" and label in ("Debian", "Debian-Security")
    )
    if not lines:
        raise PenstockError(
            "apt knows no Debian archive to build the guest from; run `apt-get update`, "
            "or set $PENSTOCK_APT_SOURCES to a sources.list that names one"
        )
    return "".join(lines)


def _build(folder: Path, log: Path) -> None:
    bootstrap(RECIPE, folder, log)
    run_step(
        [processes.require_program("fakeroot"), "sh", RECIPE / "pack.sh", folder, ROOT_UUID], log
    )


def bootstrap(
    recipe: Path,
    folder: Path,
    log: Path,
    *,
    left_out: Sequence[str] = _EXCLUDED_PATHS,
    archives: str | None = None,
) -> None:
    """Make FOLDER/root.tar: Debian with a recipe's packages.txt, after its customize.sh."""
    sources = folder / "sources.list"
    sources.write_text(archives or debian_sources())
    settings = folder / "apt.conf"
    settings.write_text(
        "".join(
            line
            for line in processes.run("apt-config", "dump").splitlines(keepends=True)
            if line.startswith(_APT_SETTINGS)
        )
    )
    command: list[str | Path] = [
        processes.require_program("mmdebstrap"),
        "--variant=essential",
        "--architectures=amd64",
        "--include=" + ",".join((recipe / "packages.txt").read_text().split()),
        f"--aptopt={settings}",
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in left_out),
        '--customize-hook=mkdir "$1/recipe"',
        f"--customize-hook=sync-in {shlex.quote(str(recipe.resolve()))} /recipe",
        '--customize-hook=chroot "$1" sh /recipe/customize.sh',
        # The apt settings may hold the password of a proxy.
        '--customize-hook=truncate -s 0 "$1/etc/apt/apt.conf.d/99mmdebstrap"',
        "",
        folder / "root.tar",
        sources,
    ]
    if os.geteuid() == 0:
        # A mount namespace keeps the chroot's mounts off the host, even if the build is killed.
        command = [processes.require_program("unshare"), "--mount", *command]
    run_step(command, log)
    sources.unlink()
    settings.unlink()


def run_step(command: processes.Command, log: Path) -> None:
    """Run one step of an image's build. A failure shows the end of the log."""
    env = {**os.environ, "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"}
    with processes.background(command, log, env=env) as process:
        if process.wait() != 0:
            raise PenstockError(
                f"the image did not build; {log} ends:\n{processes.tail_of_file(log)}"
            )
