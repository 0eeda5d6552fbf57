"""The report's page, in Chromium."""

import os
import re
import shutil

import msgspec
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from kvconform.verdict.files import write_report
from tests.unruly import MARKUP
from tests.verdict_ports import SMALL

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


def test_the_page_opens_with_what_a_customer_asks(run_port, browser, tmp_path):
    run_port("honest", SMALL)
    browser.get((tmp_path / "report/report.html").as_uri())
    keys, values = ([each.text for each in browser.find_elements(By.TAG_NAME, tag)] for tag in ("dt", "dd"))
    opening = dict(zip(keys, values, strict=True))
    assert keys == ["Port", "Device", "Driver", "Date", "Command", "Verdict", "Scope", "Not tested"]
    assert (opening["Port"], opening["Driver"], opening["Verdict"].split()[0]) == ("port (2.1)", "r535", "conforms")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d UTC", opening["Date"])
    assert opening["Command"].startswith("kvconform run --backend tests.verdict_ports:honest --device cpu")
    assert "compressor_gather" in opening["Scope"]
    assert "allocator.paged" in opening["Not tested"]


def test_hundreds_of_failures_of_one_cause_fit_on_a_screen(run_port, browser, tmp_path):
    report = run_port("one_off", "allocator.token/story/freed-slots")[2]
    results = report.backends[0].results
    (failed,) = (each for each in results if each.outcome == "failed")
    results += [msgspec.structs.replace(failed, case=f"{failed.case}-{number}") for number in range(499)]
    write_report(tmp_path / "report", report)
    browser.set_window_size(1280, 800)
    browser.get((tmp_path / "report/report.html").as_uri())
    (failure,) = browser.find_elements(By.CSS_SELECTOR, ".failure")
    assert failure.text.startswith("500 cases of allocator.token failed")
    assert failure.rect["height"] < 600
    assert failure.rect["y"] < browser.find_element(By.CSS_SELECTOR, ".matrix").rect["y"]
