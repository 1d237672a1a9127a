"""`penstock appliance check` takes what a boot takes, and refuses what a boot would ignore."""

import gzip
import json
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText

import pytest

from penstock.appliance import check
from penstock.errors import PenstockError

HEADER = "#cloud-config\n"
CONFIG = HEADER + "penstock:\n  drives: [{name: fast, serial: S7}]\n"
TEMPLATE = "## template: jinja\n" + CONFIG.replace("S7", "S{{ 3 + 4 }}")
SCRIPT = "#!/bin/sh\ntrue\n"


def mime(*parts):
    return MIMEMultipart(_subparts=[MIMEText(part, "plain", "utf-8") for part in parts]).as_string()


def archive(*parts):
    return f"#cloud-config-archive\n{json.dumps([{'content': part} for part in parts])}\n"


@pytest.fixture
def checked(tmp_path):
    def run(content):
        file = tmp_path / "user-data"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return check.check(file)

    return run


TAKEN = {
    "plain": CONFIG + "ssh_authorized_keys: [ssh-ed25519 AAAA]\ntimezone: UTC\n",
    "jinja": TEMPLATE,
    "mime": mime(SCRIPT, CONFIG, HEADER + "hostname: h\n"),
    "the later of two parts": mime(CONFIG.replace("S7", "S1"), CONFIG),
    "archive": archive(SCRIPT, CONFIG),
    "gzip": gzip.compress(CONFIG.encode()),
    "gzip of mime of jinja": gzip.compress(mime(TEMPLATE).encode()),
}


@pytest.mark.parametrize("form", TAKEN)
def test_each_of_cloud_inits_formats_is_read(checked, form):
    found = checked(TAKEN[form])
    assert ([drive.serial for drive in found.section.drives], found.warnings) == (["S7"], [])


def test_template_takes_values_from_the_meta_data_beside_it(checked, tmp_path):
    (tmp_path / "meta-data").write_text("instance-id: host1\n")
    found = checked(TEMPLATE.replace("3 + 4", "v1.instance_id") + "hostname: '{{ v1.region }}'\n")
    assert found.section.drives[0].serial == "Shost1"
    assert "only a boot can check the value of 'region" in found.warnings[0]


def test_included_data_is_not_fetched_and_a_key_for_anchors_is_only_noted(checked, tmp_path):
    (tmp_path / "more").write_text(CONFIG)
    found = checked(mime(f"#include\nfile://{tmp_path}/more\n", HEADER + "x-shared: &a 1\n"))
    assert not found.section.drives
    assert (
        "x-shared: nothing reads this key" in found.warnings[0] and "#include" in found.warnings[1]
    )


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
REFUSED = {
    ":4: ssh_authorised_keys: unknown key; did you mean `ssh_authorized_keys`": (
        CONFIG + "ssh_authorised_keys: [k]\n"
    ),
    ":4: ntp: the appliance does not run cloud-init's ntp module": CONFIG + "ntp: {}\n",
    ":4: ssh_authorized_keys: 'k' is not of type 'array'": CONFIG + "ssh_authorized_keys: k\n",
    "part-001:4: penstock.drives[0].serail: unknown key": TEMPLATE.replace("serial", "serail"),
    "put each address, serial and name in quotes": mime(CONFIG.replace("S7", "0123")),
    "it ignores part-002; make #cloud-config its first": mime(SCRIPT, CONFIG.removeprefix(HEADER)),
    "cloud-init: Failed loading yaml blob": mime(CONFIG + "a: [\n"),
    "cloud-init cannot read this": TEMPLATE + "{% if %}\n",
    "has over 50,000 values": mime(HEADER + BOMB),
    "first of 30 mistakes": HEADER + "".join(f"k{n}: 1\n" for n in range(30)),
    "has 500 keys at its top level": HEADER + "".join(f"k{n}: 1\n" for n in range(500)),
    "this gzip file is damaged": gzip.compress(CONFIG.encode())[:-12],
    "a value has become 83": mime(CONFIG, CONFIG.replace("S7", "0123")),
    "'ssh_authorised_keys' was unexpected": CONFIG
    + "users: [{name: bob, ssh_authorised_keys: [k]}]\n",
    ":4: write_files[0].permissions: 420 is not of type 'string'; put it in quotes": (
        CONFIG + "write_files: [{path: /a, permissions: 0644}]\n"
    ),
    "unpacks to over 16 MiB": gzip.compress(bytes(17 << 20), 1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_mistake_is_named(checked, message):
    with pytest.raises(PenstockError) as caught:
        checked(REFUSED[message])
    assert message in str(caught.value)


def test_machine_without_cloud_init_says_what_it_cannot_check(checked, monkeypatch, tmp_path):
    monkeypatch.setattr(check, "SYSTEM_PYTHON", tmp_path / "missing")
    assert "cloud-init's keys were not checked" in checked(CONFIG).warnings[0]
    with pytest.raises(PenstockError, match="only cloud-init can read this format"):
        checked(TEMPLATE)
