"""The page in a real browser, the card, and the terminal."""

import copy
import json
import shutil

import pictures
import pytest
import toys

import paredown
from paredown.report.card import model_card
from paredown.report.page import render_page
from paredown.report.terminal import show_results
from paredown.report.verdict import headline, warnings

HOSTILE = "<img src=//x.invalid/a onerror=alert(1)></td>[bold red]x\x1b[2J **y**"


@pytest.fixture(scope="module")
def folders(source, data, tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    paredown.compress(source, keep="60%", steps=6, data=data, soak=0.01, output=root / "language", **toys.QUICK)
    teacher = pictures.save("vit", root / "teacher")
    with pytest.warns(UserWarning, match="collapsed"):
        paredown.distill(
            "resnet8", teacher=teacher, method="dafl", steps=4, batch_size=8, output=root / "images", **pictures.QUICK
        )
    return root


def read(folder):
    return json.loads((folder / "paredown.json").read_text())


@pytest.fixture(scope="module")
def browser():
    driver, binary = shutil.which("chromedriver"), shutil.which("chromium") or shutil.which("google-chrome")
    if not (driver and binary):
        pytest.skip("needs Chromium and ChromeDriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in ("--headless", "--no-sandbox", "--disable-background-networking", "--disable-dev-shm-usage"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        opened.execute_cdp_cmd("Network.enable", {})
        opened.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["http://*", "https://*"]})
        yield opened


def visit(browser, page, width=1000, scheme="light"):
    """What it complained of, and what it asked for besides the page."""
    browser.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride",
        {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500},
    )
    browser.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
    )
    browser.get_log("performance")
    browser.get(page.as_uri())
    events = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    urls = [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]
    return browser.get_log("browser"), [url for url in urls if not url.startswith(("data:", "chrome", page.as_uri()))]


@pytest.mark.parametrize("kind", ["language", "images"])
def test_the_page_opens_without_errors_or_requests_in_light_and_dark_and_on_a_phone(browser, folders, kind):
    colours = []
    for width, scheme in ((1000, "light"), (360, "dark")):
        assert visit(browser, folders / kind / "report.html", width, scheme) == ([], [])
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        assert browser.execute_script("return [...document.images].every(image => image.naturalWidth)")
        colours.append(browser.execute_script("return getComputedStyle(document.body).color"))
    assert colours == ["rgb(0, 0, 0)", "rgb(255, 255, 255)"]
    wanted = (
        ["Training", "Generated images", "First-layer filters"]
        if kind == "images"
        else ["What was removed", "Needle in a haystack"]
    )
    assert {heading.text for heading in browser.find_elements("tag name", "h2")} >= set(wanted)


def test_the_browser_would_notice(browser, tmp_path):
    (page := tmp_path / "page.html").write_text('<img src="missing.png">')
    errors, requests = visit(browser, page)
    assert errors and requests == [(tmp_path / "missing.png").as_uri()]


def test_prompts_answers_and_names_stay_text(browser, folders, tmp_path, capsys):
    record = read(folders / "language")
    record["source"]["name"] = record["models"][-1]["name"] = record["repeat"] = HOSTILE
    record["notes"].append(HOSTILE)
    for model in record["models"]:
        model["answers"][0] |= {"prompt": HOSTILE, "answer": HOSTILE}
        model["quality"][HOSTILE] = model["quality"].pop("animals.txt") | {HOSTILE: 1.0}
    (page := tmp_path / "page.html").write_text(render_page(record))
    assert visit(browser, page) == ([], []) and not browser.find_elements("tag name", "img")
    assert browser.find_element("css selector", ".answers td").text.startswith(HOSTILE[:50])
    prose = [line for line in model_card(record, None).splitlines() if not line.startswith("    ")]
    assert all("<" not in line.replace(r"\<", "") and "**y" not in line for line in prose)
    show_results(record)
    assert "[bold red]x[2J" in (shown := capsys.readouterr().out) and "\x1b" not in shown


@pytest.mark.parametrize("kind", ["language", "images"])
def test_the_page_is_drawn_from_the_record_alone(folders, kind):
    assert render_page(read(folders / kind)) == (folders / kind / "report.html").read_text()


def test_the_card_has_the_table_and_the_longest_context(folders):
    card = (folders / "language/README.md").read_text()
    assert all(
        row in card for row in ("| Parameters |", "| Decode, tokens/s |", "| Longest context that passed | none")
    )
    assert [tile["title"] for tile in headline(read(folders / "language"))] == [
        "Parameters",
        "Decode, tokens/s",
        "Bits per byte",
    ]


def test_whatever_got_much_worse_is_said_plainly(folders):
    record = read(folders / "language")
    first = record["models"][0]
    first["needle"]["longest"], first["languages"]["German"]["right"], first["endings"]["looping"] = 256, 4, 0
    first["soak"], first["quality"]["drawn"] = {}, {"clip_score": 30.0}
    record["models"] = [first, last := copy.deepcopy(first)]
    assert warnings(record) == []
    last["needle"]["longest"], last["languages"]["German"]["right"], last["endings"]["looping"] = 0, 1, 0.5
    last["bytes"], last["speed"]["decode"] = 1, dict.fromkeys(("median", "least", "most"), 0.01)
    last["soak"], last["quality"]["drawn"] = {"slowdown": 0.5}, {"clip_score": 10.0}
    last["quality"]["animals.txt"]["bits_per_byte"] *= 10
    expected = "Perplexity", "CLIP score", "that loop", "In German", "needle", "smaller but slower", "slowed by 50%"
    assert all(words in warning for words, warning in zip(expected, warnings(record), strict=True))
