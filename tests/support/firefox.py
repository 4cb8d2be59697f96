"""Debian's Firefox, driven by WebDriver BiDi. It calls home, so use it only where there is just loopback."""

import json
import shutil
import time
from itertools import count

from websockets.sync.client import connect

from tests.support.server import Process

FIREFOX = shutil.which("firefox-esr")
ENTER = "\ue007"
QUIET = {
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "toolkit.telemetry.enabled": False,
}


class Firefox(Process):
    """One tab. `errors` has what its pages have thrown or logged as errors."""

    def __init__(self):
        assert not _has_routes(), "Firefox must not reach a network"
        options = "--headless", "--no-remote", "--profile", ".", "--remote-debugging-port", 0
        super().__init__([FIREFOX, *options], r"BiDi listening on (ws://\S+)\n")
        self.env["HOME"] = str(self.folder)
        lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in QUIET.items())
        (self.folder / "user.js").write_text("".join(lines))
        self._ids, self.errors = count(), []

    def started(self, match):
        self._socket = connect(f"{match[1]}/session", proxy=None, open_timeout=60, ping_interval=None)
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._tab = self._send("browsingContext.create", type="tab")["context"]

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(60)))["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def _until(self, expression):
        deadline, target = time.monotonic() + 30, {"context": self._tab}
        while True:
            answer = self._send("script.evaluate", expression=expression, target=target, awaitPromise=False)
            if answer["type"] == "success" and answer["result"].get("value"):
                return
            assert time.monotonic() < deadline, (expression, answer, self.errors)
            time.sleep(0.05)

    def visit(self, url):
        self._send("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def shows(self, selector, text):
        self._until(f"{_find(selector, text)} !== undefined")

    def focus(self, selector, text=""):
        """Once it is enabled. A field's text is selected."""
        found = _find(f"{selector}:not(:disabled, [aria-disabled=true])", text)
        self._until(f"((it) => (it.focus(), it.select?.(), document.activeElement === it))({found})")

    def type(self, keys):
        actions = [{"type": way, "value": key} for key in keys for way in ("keyDown", "keyUp")]
        keyboard = {"type": "key", "id": "keyboard", "actions": actions}
        self._send("input.performActions", context=self._tab, actions=[keyboard])


def _has_routes():
    with open("/proc/net/route") as routes:
        return len(routes.readlines()) > 1


def _find(selector, text):
    every = f"[...document.querySelectorAll({json.dumps(selector)})]"
    return f"{every}.find((each) => each.textContent.includes({json.dumps(text)}))"
