"""The machine's own Chromium, driven by Playwright."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@contextmanager
def chromium():
    program = os.environ.get("REFBN_CHROMIUM") or shutil.which("chromium")
    assert program, "install chromium, or name it in REFBN_CHROMIUM"
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET)
