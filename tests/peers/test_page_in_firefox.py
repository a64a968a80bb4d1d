"""The page in the machine's own Firefox, which Playwright cannot drive."""

import base64
import os
import shutil
import socket
from pathlib import Path

import pytest
from marionette_driver import By, Keys, Wait
from marionette_driver.marionette import Marionette

import refbn


@pytest.fixture
def firefox(tmp_path):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "install Firefox"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = str(tmp_path / "firefox.log")
    browser = Marionette(
        "127.0.0.1", port, bin=os.path.realpath(program), headless=True, gecko_log=log
    )
    browser.start_session()
    yield browser
    browser.cleanup()


def test_the_page_draws_answers_and_remembers(firefox, run, tmp_path):
    def text(selector):
        return firefox.find_element(By.CSS_SELECTOR, selector).text

    run("explain", "--html", "page.html")
    firefox.navigate((tmp_path / "page.html").as_uri())
    firefox.find_element(By.CSS_SELECTOR, "#target option[value=bronc]").click()
    firefox.find_element(By.ID, "sharpness").send_keys(Keys.HOME, Keys.ARROW_RIGHT)
    firefox.refresh()
    asia = refbn.load_network("asia")
    smoke = text("#question").removeprefix("P(bronc | smoke = ").removesuffix(")")
    model = refbn.construct(asia.graph, sharpness=0.25)
    ((expected, _),) = model.predict(refbn.sample(asia, 12, rng=0), {"smoke": smoke}, "bronc")
    assert float(text("#answer td.transformer")) == pytest.approx(expected, abs=5.1e-5)
    firefox.find_element(By.CSS_SELECTOR, "#weights .scroll").send_keys(Keys.ARROW_DOWN)
    assert text("#weights .reading") == "target: bronc → not_parent: smoke = yes is -1"
    if folder := os.environ.get("REFBN_SCREENSHOTS"):
        Path(folder, "firefox.png").write_bytes(base64.b64decode(firefox.screenshot()))
    firefox.go_back()  # past both keys at once
    Wait(firefox).until(lambda _: text("#sharpness-value") == "79")
    for flags in ("--missing", "em"), ("--construction", "structure"):
        run("explain", "sprinkler", "-n", 20, *flags, "--html", f"{flags[1]}.html")
        firefox.navigate((tmp_path / f"{flags[1]}.html").as_uri())
        assert 0 < float(text("#answer td.transformer")) < 1
