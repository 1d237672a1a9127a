"""How two hosts tell that a path leads to the same data."""

from pathlib import Path

import pytest

from penstock.host import shared_paths


def device(folder, **attributes):
    """A block device's folder in sysfs. Two underscores in a name stand for a slash."""
    for name, value in attributes.items():
        (file := folder / name.replace("__", "/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{value}\n")
    return shared_paths.of_device(folder)


@pytest.mark.parametrize("attribute", ["wwid", "device__wwid", "dm__uuid", "md__uuid", "serial"])
def test_device_is_known_by_its_id_and_not_by_its_name(tmp_path, attribute):
    one, same, other = (
        device(tmp_path / name, **{attribute: value})
        for name, value in (("sda", "naa.1"), ("sdb", "naa.1"), ("sdc", "naa.2"))
    )

    assert one and one == same != other


def test_partitions_of_one_device_differ(tmp_path):
    whole = device(tmp_path, wwid="naa.1")
    first, second = (device(tmp_path / f"p{n}", partition=n, start=n * 2048) for n in (1, 2))

    assert len({whole, first, second, None}) == 4


def test_device_without_an_id_has_no_fingerprint(tmp_path):
    assert device(tmp_path, dm__uuid="", size=2048) is None
    assert device(tmp_path / "p1", partition=1, start=2048) is None
    assert shared_paths.fingerprint(Path(tmp_path / "missing")) is None
