"""The agent that runs operations for another host, reached here as the host `local`."""

import json
from importlib import metadata

import pytest

from penstock.errors import NotFound, PenstockError
from penstock.multihost import shares
from penstock.ssh import connection
from penstock.target import Target


def test_agent_of_the_released_protocol_is_refused_before_any_call(
    tmp_path, monkeypatch, state_dir
):
    hello = json.dumps({"penstock": metadata.version("penstock"), "protocol": 3})
    (agent := tmp_path / "penstock").write_text(f"#!/bin/sh\necho '{hello}'\nexec cat >/dev/null\n")
    agent.chmod(0o755)
    monkeypatch.setenv("PENSTOCK", str(agent))

    refusal = "local has Penstock .* with agent protocol 3 and .*; install the same release"
    with pytest.raises(PenstockError, match=refusal), connection.connected(["local"]):
        pytest.fail("the agent was accepted")


def test_error_of_another_host_keeps_its_kind(state_dir):
    with (
        connection.connected(["local"]) as (host,),
        pytest.raises(NotFound, match="local: there is no fleet named absent"),
    ):
        shares.nqn_of(host, "absent", Target())
