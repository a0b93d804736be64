"""The system's headless Chromium, and pages that record whatever goes wrong in them."""

import os
import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

DESKTOP = {"width": 1280, "height": 900}
PHONE = {"width": 375, "height": 740}


@contextmanager
def chromium():
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "Install chromium, or name the program in CHROMIUM."
    with sync_playwright() as driver, closing(driver.chromium.launch(executable_path=program)) as b:
        yield b


def open_page(browser, url, viewport=DESKTOP, **options):
    page = browser.new_page(viewport=viewport, **options)
    page.set_default_timeout(120_000)
    page.faults, page.fetched = [], []
    page.on("pageerror", lambda error: page.faults.append(str(error)))
    page.on("console", lambda said: said.type == "error" and page.faults.append(said.text))
    page.on("request", lambda request: page.fetched.append(request.url))
    page.goto(url)
    return page
