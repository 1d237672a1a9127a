"""Debian's chromium, headless, driven through its DevTools pipe."""

import json
import subprocess
from contextlib import contextmanager

from penstock.util import processes

_FLAGS = (
    "--headless",
    "--no-sandbox",  # The tests may run as root.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--remote-debugging-pipe",
)


class Browser:
    """One tab. `events` are those since its page began to load."""

    def __init__(self, process):
        self._process, self._unread, self._session, self.events = process, b"", {}, []
        tab = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self._call(f"{domain}.enable")
        self._call("Page.setLifecycleEventsEnabled", enabled=True)

    def open(self, file, width=1280):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        # A script might still reach the page before, which is loaded too.
        loaded = "load", self._call("Page.navigate", url=file.as_uri())["loaderId"]
        while loaded not in ((e["name"], e["loaderId"]) for e in self.seen("Page.lifecycleEvent")):
            self.events.append(self._receive())
        assert self.evaluate("location.href") == file.as_uri()

    def evaluate(self, script):
        reply = self._call(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def seen(self, *methods):
        return [event["params"] for event in self.events if event["method"] in methods]

    def _call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while "id" not in (message := self._receive()):
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1()
            assert chunk, "chromium has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@contextmanager
def running_browser(folder):
    # The pipe is descriptors 3 and 4.
    command = ["timeout", "600", "sh", "-c", 'exec "$@" 3<&0 4>&1 <&2 >&2', "sh"]
    command += [processes.require_program("chromium"), *_FLAGS, f"--user-data-dir={folder}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield Browser(process)
        finally:
            processes.stop(process)
