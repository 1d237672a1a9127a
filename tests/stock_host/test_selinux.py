"""The SELinux module compiles. No test runs under SELinux."""

import shutil

from penstock.util import processes
from penstock.vm import host_policy


def test_module_compiles_against_the_reference_policy(tmp_path):
    for file in host_policy.FILES.glob("penstock.??"):
        shutil.copy(file, tmp_path)

    processes.run("make", "-C", tmp_path, "-f", "/usr/share/selinux/devel/Makefile", "penstock.pp")

    assert b"penstock_runtime_t" in (tmp_path / "penstock.pp").read_bytes()
