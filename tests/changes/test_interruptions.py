"""Kills the command or the daemon at a random moment, and runs two commands at once, under load.

After each round the target must hold what some order of the commands gives, with each whole or
absent. PENSTOCK_CHANGE_ROUNDS sets how many rounds there are, and PENSTOCK_CHANGE_SEED the choices.
"""

import collections
import itertools
import os
import random
import re
import signal
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pytest

from ..framework import effort
from ..framework.mock_guest.protocol import DEADLINE_S
from ..framework.mock_libvirt import is_frozen
from ..framework.waiting import wait_until
from .host import Host
from .launcher import Launcher
from .model import BUSY, HOST_NQN, MOST_BYTES, NAMES, Commands

SEED = int(os.environ.get("PENSTOCK_CHANGE_SEED", 1))
ROUNDS = int(os.environ.get("PENSTOCK_CHANGE_ROUNDS", 0))
# A job does not make others wait for it, so they may be refused while it runs.
BESIDE_A_JOB = re.compile(r"job \S+ is making|in use by export job|an (im|ex)port is running")


def explanations(state, ran, daemon_died):
    """Each state that the commands can have left, with the commands that are absent from it."""
    for order in itertools.permutations(ran):
        found = [(state, [])]
        for command, outcome in order:
            is_cut_short = outcome.status != 0 and (outcome.was_killed or daemon_died)
            may_be_absent = is_cut_short or BESIDE_A_JOB.search(outcome.output)
            following = []
            for before, absent in found:
                after = command.applied(before)
                if after and (outcome.status == 0 or is_cut_short):
                    following.append((after, absent))
                if outcome.status != 0 and (may_be_absent or not after):
                    following.append((before, [*absent, command]))
            found = following
        yield from found


def is_alike(expected, seen, ran):
    """An export makes a thick disk thick again, even if a snapshot has made it thin meanwhile."""
    if {command.kind.split("_")[0] for command, _ in ran} == {"export", "snapshot"}:
        for name in expected.disks.keys() & seen.disks.keys():
            expected.disks[name] = replace(expected.disks[name], thin=seen.disks[name].thin)
    return expected == seen


class Rounds:
    def __init__(self, host, launchers):
        self.host, self.launchers, self.random = host, launchers, random.Random(SEED)
        self.commands, self.state = Commands(self.random, host), host.observe()
        self.seconds = collections.defaultdict(lambda: 0.1)
        self.tally = collections.defaultdict(collections.Counter)

    def choose(self):
        """Of the kinds that would change something now, the one that has had the fewest turns."""
        kinds = self.random.sample(self.commands.kinds, len(self.commands.kinds))
        # Five kinds make a disk, and each needs a deletion to free a name.
        turns = {it: self.tally[it]["chosen"] // (5 if it == "delete" else 1) for it in kinds}
        for kind in sorted(kinds, key=turns.get):
            for name in self.random.sample(NAMES, len(NAMES)):
                after = (command := self.commands(kind, name)).applied(self.state)
                if not after or (after == self.state and kind != "upgrade"):
                    continue
                if max(disk.size_bytes for disk in after.disks.values()) <= MOST_BYTES:
                    self.tally[kind]["chosen"] += 1
                    return command, name
        raise AssertionError("no command can run")

    def prepare_unshare(self, command):
        """`unshare` wants the hosts that were let in with --allow shut out first."""
        for disk in self.host.call("penstock_disk_list") if command.kind == "unshare" else ():
            if disk["share"] and HOST_NQN in disk["share"]["hosts"]:
                self.host.call(
                    "nvmf_subsystem_remove_host", nqn=disk["share"]["nqn"], host=HOST_NQN
                )

    def run(self, commands, victim=None):
        """Returns each command with its outcome, once all is calm again."""
        moment_s = self.random.uniform(0, 1.1 * self.seconds[commands[0].kind])
        # Most of a command's time is its own. This way half of the kills land within its call.
        follows_a_save = victim == "daemon" and self.random.random() < 0.5
        lanes = list(zip(self.launchers, commands, strict=False))
        for command in commands:
            self.prepare_unshare(command)
        saved, began = self.last_save(), time.monotonic()
        for index, (launcher, command) in enumerate(lanes):
            launcher.begin(command.words, moment_s if (victim, index) == ("command", 0) else None)
        kill_at = began + moment_s if victim == "daemon" and not follows_a_save else None
        while not all(launcher.is_done() for launcher, _ in lanes):
            assert time.monotonic() < began + 2 * DEADLINE_S, "a command hangs"
            if follows_a_save and self.last_save() != saved:
                follows_a_save, kill_at = False, time.monotonic() + self.random.expovariate(200)
            if kill_at and time.monotonic() >= kill_at:
                break
            self.host.load.step()
            time.sleep(0.0005)
        if victim == "daemon":
            self.host.kill_daemon()
        ran = [(command, launcher.result()) for launcher, command in lanes]
        if victim == "daemon":
            self.host.revive()
        self.host.settle()
        for command, outcome in ran:
            if outcome.status == 0:
                self.seconds[command.kind] = outcome.seconds
        wait_until(lambda: not self.host.ask_libvirt(lambda: is_frozen(self.host.busy_domain)))
        return ran

    def last_save(self):
        status = self.host.config.stat()
        return status.st_ino, status.st_mtime_ns

    def judge(self, ran, daemon_died=False):
        """Moves on to the state that is seen. Returns the commands that are absent from it."""
        seen = self.host.observe()
        for expected, absent in explanations(self.state, ran, daemon_died):
            if is_alike(expected, seen, ran):
                self.state = expected
                return absent
        story = "\n".join(f"{command.words}: {outcome}" for command, outcome in ran)
        raise AssertionError(f"from {self.state}\n{story}\ncannot lead to {seen}")

    def play(self):
        first, name = self.choose()
        commands, victim = [first], self.random.choice(["command", "daemon", "daemon", None])
        if not victim or self.random.random() < 0.4:
            # Often the same again, and always on the same disk.
            kind = self.random.choice([first.kind, *self.random.sample(self.commands.kinds, 3)])
            if {first.kind, kind} != {"share", "unshare"} and first.kind != "upgrade" != kind:
                commands.append(self.commands(kind, name))
        crashes = self.host.libvirt_crashes
        ran = self.run(commands, victim)
        absent = self.judge(ran, victim == "daemon" or self.host.libvirt_crashes > crashes)
        if victim and ran[0][1].status != 0:
            self.tally[first.kind][f"{victim} killed"] += 1
            self.tally[first.kind]["absent" if first in absent else "whole"] += 1
        self.tally[first.kind]["paired"] += len(commands) - 1
        for command in absent:
            if command.applied(self.state):
                [(_, outcome)] = ran = self.run([command])
                assert outcome.status == 0, f"{command.words} fails again: {outcome.output}"
                assert self.judge(ran) == []
        self.tidy(name)

    def tidy(self, name):
        """Gives a disk new data, and removes the files that no disk or pool has."""
        for disk in self.host.call("penstock_disk_list"):
            # A detach that was killed after libvirt's part leaves the record for its repeat.
            if disk["domain"] and not self.state.disks[disk["name"]].attached:
                [(_, outcome)] = self.run([self.commands("detach", disk["name"])])
                assert outcome.status == 0, outcome.output
        if name in self.state.disks:
            self.state.disks[name].tag = self.random.getrandbits(63)
            self.host.write_tag(name, self.state.disks[name].tag)
        listed = self.host.call("penstock_disk_list") + self.host.call("penstock_pool_list")
        used = {Path(each["path"]) for each in listed if each["path"]}
        for path in {*self.host.data.iterdir(), *self.host.images.iterdir()} - used:
            path.unlink()
            self.state.files.pop(path.name, None) if path.parent == self.host.data else None


@pytest.fixture
def rounds():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        folder.chmod(0o711)
        host = stack.enter_context(Host(folder, SEED))
        launchers = [stack.enter_context(closing(Launcher(host.environment))) for _ in range(2)]
        yield Rounds(host, launchers)


def test_each_change_is_whole_or_absent_and_can_be_repeated(rounds):
    for number in range(ROUNDS or effort.rounds(len(rounds.commands.kinds))):
        try:
            rounds.play()
        except BaseException as error:
            log = rounds.host.running.log.read_text()[-3000:]
            error.add_note(f"In round {number} of seed {SEED}. The daemon's log ends:\n{log}")
            raise
    rounds.host.load.verify_all()
    assert BUSY in rounds.state.disks
    print(f"\n{rounds.host.load.verified} requests were verified")
    print(f"libvirtd crashed {rounds.host.libvirt_crashes} times")
    assert rounds.host.libvirt_crashes <= 1 + ROUNDS // 100
    for kind, counts in sorted(rounds.tally.items()):
        print(f"{kind:16}", ", ".join(f"{key} {count}" for key, count in sorted(counts.items())))
    if ROUNDS >= 1000:
        for kind in rounds.commands.kinds:
            ways = ("command killed", "daemon killed", "paired")
            assert all(rounds.tally[kind][way] for way in ways if kind != "upgrade"), kind


def test_rounds_go_on_after_libvirtd_has_crashed(rounds):
    rounds.host.libvirt.process.send_signal(signal.SIGSEGV)

    rounds.play()

    assert rounds.host.libvirt_crashes == 1
