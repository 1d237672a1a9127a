"""`scripts/fetch-source` on a host whose archive is laid out as Ubuntu's, in a local folder."""

import hashlib
import platform
import tarfile
from pathlib import Path

import pytest

CODENAME = platform.freedesktop_os_release()["VERSION_CODENAME"]
# As much of each source package as the script uses.
FIO = {
    "ioengines.h": "",
    "configure": "#!/bin/sh\necho '#define CONFIG_64BIT' >config-host.h\n",
    "FIO-VERSION-GEN": "echo 'FIO_VERSION = fio-3.36' >FIO-VERSION-FILE\n",
}
QEMU = {
    "subprojects/libvhost-user/libvhost-user.c": "/* 8.2 */",
    "include/qemu/atomic.h": "",
    "include/standard-headers/linux/virtio_ring.h": "",
}


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def listed(file, name):
    content = file.read_bytes()
    return f" {hashlib.sha256(content).hexdigest()} {len(content)} {name}\n"


def publish(archive, component, package, version, suffix, files):
    """Add a source package to the archive. Returns the line of the Release file for its index."""
    tree, pool = archive / f"{package}-{version}", Path("pool", component)
    for name, text in files.items():
        write(tree / name, text)
        (tree / name).chmod(0o755)
    tarball = archive / pool / f"{package}_{version}.orig.tar.{suffix}"
    tarball.parent.mkdir(parents=True)
    with tarfile.open(tarball, f"w:{suffix}") as tar:
        tar.add(tree, tree.name)
    name = f"{component}/source/Sources"
    write(
        index := archive / "dists" / CODENAME / name,
        f"Package: {package}\nBinary: {package}\nVersion: {version}-1ubuntu1\nDirectory: {pool}\n"
        f"Checksums-Sha256:\n{listed(tarball, tarball.name)}",
    )
    return listed(index, name)


@pytest.fixture
def fetch(run, checkout, tmp_path):
    archive, etc = tmp_path / "archive", tmp_path / "etc"
    indexes = publish(archive, "main", "qemu", "8.2.2+ds", "xz", QEMU)
    indexes += publish(archive, "universe", "fio", "3.36", "gz", FIO)
    release = f"Origin: Ubuntu\nCodename: {CODENAME}\nDate: Thu, 25 Apr 2024 15:10:33 UTC\n"
    write(archive / "dists" / CODENAME / "Release", f"{release}SHA256:\n{indexes}")
    write(
        etc / "sources.list.d/ubuntu.sources",
        f"Types: deb\nURIs: copy:{archive}\nSuites: {CODENAME} {CODENAME}-updates\n"
        "Components: main restricted universe multiverse\n",
    )
    # A vendor's archive for the same release, which cannot be reached.
    write(etc / "sources.list.d/vendor.list", f"deb copy:{tmp_path}/gone {CODENAME} main\n")
    write(
        tmp_path / "apt.conf",
        f'Dir::Etc "{etc}"; Acquire::AllowInsecureRepositories "true";\n'
        'APT::Get::AllowUnauthenticated "true"; Acquire::Retries::Delay "false";\n',
    )

    def fetch(what):
        settings = {"APT_CONFIG": tmp_path / "apt.conf", "FIO_SRC": "", "QEMU_SRC": ""}
        run(checkout / "scripts/fetch-source", what, tmp_path / what, **settings)
        return tmp_path / what

    return fetch


def test_fio_is_found_in_universe(fetch):
    assert 'FIO_VERSION "fio-3.36"' in (fetch("fio-headers") / "config-host.h").read_text()


def test_qemu_is_found_in_main(fetch):
    assert (fetch("libvhost-user") / "libvhost-user.c").read_text() == "/* 8.2 */"
