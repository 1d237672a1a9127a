"""Fixtures for the tests on several hosts."""

import pytest

from .lan import Lan


@pytest.fixture
def lan(monkeypatch):
    monkeypatch.delenv("LIBVIRT_DEFAULT_URI", raising=False)
    with Lan() as made:
        yield made
