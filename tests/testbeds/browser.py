"""Real Chromium, driven by Playwright. It can reach nothing but 127.0.0.1."""

import contextlib

from tests.patience import slack
from tests.testbeds.machine import find_program

# Each window would load the address bar's popups, which cost more CPU than most tests. Only the last
# --disable-features counts, so the second line repeats those of Playwright's own that matter here.
FEATURES_OFF = [
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup"),
    *("AimEnabled", "HttpsUpgrades", "NetworkTimeServiceQuerying", "OptimizationHints", "PaintHolding"),
]
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    f"--disable-features={','.join(FEATURES_OFF)}",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
    "--no-proxy-server",
]


@contextlib.contextmanager
def chromium():
    program = find_program("chromium", "Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS, timeout=600_000)


def expect(target):
    from playwright.sync_api import expect

    expect.set_options(timeout=1000 * slack(120))
    return expect(target)


def see(locator, text):
    """Wait until the element has this text in it, or, for a list, until the elements have exactly these."""
    if isinstance(text, list):
        expect(locator).to_have_text(text)
    else:
        expect(locator).to_contain_text(text)
