"""The report's page, in Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.unruly import MARKUP

QUIET = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"


@pytest.fixture
def browser():
    if (driver := shutil.which("chromedriver")) is None:
        pytest.skip("chromedriver is not on the PATH")
    options = webdriver.ChromeOptions()
    for flag in QUIET.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_the_page_shows_a_failure_and_keeps_a_backends_words_as_text(run_on, browser, tmp_path):
    run_on("markup", "--level", "smoke", cases="freed-slots")
    browser.get((tmp_path / "report/report.html").as_uri())

    def find(selector):
        return browser.find_elements(By.CSS_SELECTOR, selector)

    assert browser.title == "kvconform: level smoke, seed 0"
    assert not find("img, script, link, iframe")
    assert find(".opening dd")[0].text.startswith(MARKUP)
    assert find(".verdict")[0].text == "fails"
    assert MARKUP in find(".failure pre")[0].text
    assert [cell.text for cell in find(".matrix td.bad")] == ["1"]

    boxes = find(".box.differs")
    assert [[side.text for side in box.find_elements(By.TAG_NAME, "span")] for box in boxes] == [["1", "3"], ["3", "1"]]
    assert boxes[0].rect["y"] == boxes[1].rect["y"]

    assert not find(".rules table")[0].is_displayed()
    find(".rules summary")[0].click()
    assert "allocator.alloc" in find(".rules table")[0].text
