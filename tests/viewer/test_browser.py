"""The real command, in real Chromium."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import sync_playwright
from support.agent_run import EASY, GREP, HARD, agent_archive
from support.pages import MARKUP, record_of_markup
from support.records import make_archive

from rollbook.analysis.viewer.pages import create_app
from rollbook.analysis.viewer.server import address, listen
from rollbook.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]

OFFLINE = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# `view` with the training libraries made impossible to import.
VIEW = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.modules.update(torch=None, transformers=None)
from rollbook.cli.main import main
sys.exit(main(["view", "--port", "0", *sys.argv[1:]]))
"""
A4 = round((210 - 2 * 12) / 25.4 * 96)  # CSS pixels between the report's margins.
at_each_width = pytest.mark.parametrize("sized", [390, 640, 1280], indirect=True)
on_paper_too = pytest.mark.parametrize("sized", [390, 640, 1280, "A4"], indirect=True)
# With every fold open: the text that runs past its card, its cell or the page.
CUT_OFF = """() => {
    document.querySelectorAll("details").forEach(fold => fold.open = true);
    const page = document.documentElement, range = document.createRange();
    const cut = page.scrollWidth > page.clientWidth ? ["the page"] : [];
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const text = texts.currentNode, parent = text.parentElement;
        if (!text.data.trim() || parent.closest("pre, select")) continue;
        range.selectNodeContents(text);
        const box = range.getBoundingClientRect();
        const holders = [page, parent.closest(".card"), parent.closest("td")].filter(Boolean);
        const outside = edge => box.left < edge.left - 1 || box.right > edge.right + 1;
        if (box.width && holders.some(holder => outside(holder.getBoundingClientRect())))
            cut.push(text.data);
    }
    return cut;
}"""


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (executable := next(found, None)):
        reason = "no chromium on PATH; scripts/ensure-chromium installs it, as root"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE, timeout=300_000)


@pytest.fixture
def page(browser):
    """Fails the test if a page logs an error, as it does when the security policy is broken."""
    with browser.new_context() as context:
        context.set_default_timeout(300_000)
        page, errors = context.new_page(), []
        page.on("console", lambda said: said.type == "error" and errors.append(said.text))
        yield page
    assert errors == []


@contextmanager
def serving(path):
    server = listen(create_app([path]), 0)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield address(server)
    finally:
        server.shutdown()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(agent_archive(tmp_path_factory.mktemp("agent"))) as url:
        yield url


@pytest.fixture(scope="module")
def tab(browser, site):
    with browser.new_context(base_url=site.partition("?")[0]) as context:
        context.set_default_timeout(120_000)
        page = context.new_page()
        page.goto(site)
        yield page


@pytest.fixture
def sized(tab, request):
    """The shared tab, at a width or as on paper. Only a refused filter may log an error."""
    paper, errors = request.param == "A4", []
    tab.emulate_media(media="print" if paper else "screen")
    tab.set_viewport_size({"width": A4 if paper else request.param, "height": 600})

    def log(said):
        if said.type == "error" and "status of 400" not in said.text:
            errors.append(said.text)

    tab.on("console", log)
    yield tab
    tab.remove_listener("console", log)
    assert errors == []


@contextmanager
def viewing(path):
    command = [sys.executable, "-c", VIEW, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
            process.send_signal(signal.SIGINT)
            assert process.wait(300) == 0
        finally:
            process.kill()


def follow(page, target):
    with page.expect_navigation():
        target.click()


def submit(page, **fields):
    for name, value in fields.items():
        page.fill(f"[name={name}]", value)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def texts(within, selector):
    return [" ".join(text.split()) for text in within.locator(selector).all_inner_texts()]


def in_view(page, selector):
    return 0 <= page.locator(selector).bounding_box()["y"] < page.viewport_size["height"]


def assert_whole(page):
    assert page.evaluate(CUT_OFF) == []


def test_from_a_point_on_a_curve_to_an_episode(page, sweep):
    stored = pq.read_table(sweep / "episodes").to_pylist()
    step = [e for e in stored if (e["run_id"], e["step"]) == ("train-a1-s0", 2)]
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    with viewing(sweep) as start:
        page.goto(start)
        assert page.url == start.partition("?")[0]
        follow(page, page.locator(".legend a", has_text="other · train · seed 0"))
        point = page.locator("figure", has_text="resolve_rate").locator("svg a").nth(1)
        rate = sum(e["resolved"] for e in step) / len(step)
        assert point.text_content() == f"other · train · seed 0 · step 2: {100 * rate:g}%"
        follow(page, point.locator("circle"))

        assert page.inner_text("h1") == "Groups of step 2"
        signs = ["✓" if e["resolved"] else "✗" for e in step]
        assert page.locator(".chip").all_inner_texts() == signs
        follow(page, page.locator(".chip").nth(5))

        assert step[5]["episode_id"] in page.inner_text(".crumbs")
        assert page.locator("pre").all_inner_texts() == ["Solve train-1.", "It is 4."]
        follow(page, page.get_by_role("link", name="Tokens"))
        colours = page.locator(".tokens span").evaluate_all(
            "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
        )
        assert [colour == colours[0] for colour in colours] == [True] * 3 + [False] * 6

        follow(page, page.get_by_role("link", name="Side by side"))
        left, right = page.locator("section h3").all()
        assert [side.inner_text().split()[0] for side in (left, right)] == ["other", "main"]
        assert left.bounding_box()["y"] == right.bounding_box()["y"]

        follow(page, page.get_by_role("link", name="Episodes"))
        page.select_option("[name=fate]", "trained")
        page.select_option("[name=in]", "all")
        submit(page, text="solve TRAIN-1")
        matching = sum((e["fate"], e["task_id"]) == ("trained", "train-1") for e in stored)
        assert page.inner_text(".total") == f"{matching} episodes"
        with page.expect_download() as download:
            page.get_by_role("link", name="Download as CSV").click()
        assert len(download.value.path().read_text().splitlines()) == 1 + matching
    assert all(url.startswith(start.partition("?")[0]) for url in requests)
    assert [url for url in requests if "token=" in url] == [start]


def assert_markup_is_text(page):
    text = page.inner_text("body")
    assert all(f"{place}{MARKUP}" in text for place in ("task", "say", "patch", "log"))
    assert page.locator("script, img").count() == 0
    assert page.title() != "1"


def test_what_a_model_wrote_shows_as_text_in_the_viewer(page, tmp_path):
    with serving(record_of_markup(tmp_path)) as url:
        page.goto(url)
        follow(page, page.locator("svg a circle").first)
        follow(page, page.locator(".chip"))
        assert_markup_is_text(page)
        follow(page, page.get_by_role("link", name="Side by side"))
        assert_markup_is_text(page)
        follow(page, page.get_by_role("link", name="Episodes"))
        submit(page, text="<script>")
        follow(page, page.locator(".excerpt a", has_text="turn 2"))
        assert page.locator("mark").all_inner_texts() == ["<script>"]
        assert_markup_is_text(page)


def test_what_a_model_wrote_shows_as_text_in_the_report(page, tmp_path):
    assert main(["report", str(record_of_markup(tmp_path / "run")), "--out", str(tmp_path)]) == 0
    page.goto((tmp_path / "report.html").as_uri())
    page.locator("details.card > summary").click()
    assert_markup_is_text(page)


@at_each_width
def test_a_search_is_of_the_agents_words_as_shown(sized):
    sized.goto("/episodes?split=train&text=submit")
    assert texts(sized, ".total") == ["0 episodes"]
    sized.select_option("[name=in]", label="everything")
    submit(sized, text="submit")
    assert texts(sized, ".total") == ["24 episodes"]
    sized.goto("/episodes?text=ncat")
    assert texts(sized, ".total") == ["0 episodes"]

    submit(sized, text=GREP)
    assert texts(sized, ".excerpt") == [f"turn 3 command: cd repo {GREP}"] * 6
    assert texts(sized, ".excerpt mark") == [GREP] * 6
    points = sized.locator("figure", has_text="Matches").locator("svg a")
    assert [text.partition("step ")[2] for text in points.all_text_contents()] == [
        f"{step}: {step} of 8" for step in (1, 2, 3)
    ]
    assert "6 of 24 episodes match. Pay +1 [" in texts(sized, ".totals")[0]
    assert_whole(sized)
    follow(sized, points.nth(1).locator("circle"))
    assert texts(sized, ".total") == ["2 episodes"]
    follow(sized, sized.locator(".excerpt a").first)
    assert texts(sized, ":target mark") == [GREP]


@at_each_width
def test_a_turn_has_a_number_and_a_link(sized):
    sized.goto("/episode?id=train-000001-000000-0000")
    assert texts(sized, ".turn > summary a") == [f"#{n}" for n in range(1, 6)]
    assert not in_view(sized, "#turn-5")
    sized.get_by_role("link", name="#5").click()
    copied = sized.url
    sized.goto("about:blank")
    sized.goto(copied)
    assert texts(sized, ":target pre") == ["Done."]
    assert in_view(sized, "#turn-5")
    assert_whole(sized)


@at_each_width
def test_a_groups_task_opens_that_group_with_its_differences_marked(sized):
    sized.goto("/groups?run=train&step=2")
    assert_whole(sized)
    follow(sized, sized.get_by_role("link", name=EASY))
    assert texts(sized, "section h3") == ["main · train · seed 0 · step 2"] * 2
    marked = [texts(side, "mark") for side in sized.locator("section").all()]
    assert marked == [[GREP, "+right"], ["cat a.py", "+wrong"]]
    assert_whole(sized)
    sized.select_option("[name=right]", "train-000003-000000-0000")
    follow(sized, sized.get_by_role("button", name="Show").last)
    assert [name[-6:] for name in texts(sized, "section h3")] == ["step 2", "step 3"]
    assert texts(sized, "mark") == []


@at_each_width
def test_tokens_name_their_largest_difference_and_only_trained_ones_look_trained(sized):
    def colour():
        return sized.locator("#token-4").evaluate("e => getComputedStyle(e).backgroundColor")

    sized.goto("/tokens?id=train-000001-000001-0000")
    assert texts(sized, ".swatch")[0] == "the policy's tokens, not trained (fate flat)"
    untrained = colour()
    sized.goto("/tokens?id=train-000001-000000-0000")
    assert (texts(sized, ".swatch")[0], colour() != untrained) == ("trained", True)
    assert texts(sized, ".largest b") == ["-0.5", "+0.125"]
    follow(sized, sized.locator(".largest a").first)
    title = sized.get_attribute(":target", "title")
    assert title.startswith("position 6 ")
    assert "learner − sampler -0.5 " in title
    assert_whole(sized)


@at_each_width
def test_the_step_filter_takes_lists_and_dashes_and_keeps_the_form(sized):
    sized.goto("/groups?fate=flat")
    for typed, steps in [("1,3", ["1", "3"]), ("1\u20133", ["1", "2", "3"]), ("1 0", [])]:
        submit(sized, step=typed)
        assert texts(sized, ".rows [data-label=Step]") == steps
        assert [sized.input_value(f"[name={name}]") for name in ("step", "fate")] == [typed, "flat"]
    assert texts(sized, "[role=alert]")[0].startswith("step: '1 0' is not a step")
    assert_whole(sized)


@at_each_width
def test_the_first_page_has_the_reports_rates_and_leads_to_it(sized):
    sized.goto("/")
    rates = texts(sized, ".estimates tr:has(td)")
    assert rates[1].startswith("RL step-3 75.0% [")
    assert_whole(sized)
    follow(sized, sized.get_by_role("link", name="Report", exact=True))
    assert [row for row in texts(sized, ".estimates tr:has(td)") if "%" in row] == rates


@on_paper_too
def test_the_report_explains_itself_at_a_glance(sized):
    sized.goto("/report")
    assert in_view(sized, ".glance li:last-child")
    assert texts(sized, ".glance li")[:2] == [
        "Ended in a format error or at a limit, on heldout: RFT 5 of 8, RL step-3 1 of 8.",
        "Never solved in training, by bug: length (0 of 12 episodes resolved, never trained).",
    ]
    assert_whole(sized)
    assert texts(sized, ".by-column td:first-child") == [
        "length never solved, never trained",
        "add",
    ]
    assert texts(sized, ".never li")[0] == f"{HARD} 12 episodes · length"
    assert texts(sized, "#behaviours ~ .card [data-label=Early]") == ["50.0%"]
    assert texts(sized, ".endings .legend")[0] == "Submitted 3 FormatError 5"

    mean = texts(sized.locator("section", has_text="mean of the held-out"), "tr")[2]
    assert mean.startswith("RL step-3 37.5% ")
    assert "suites weigh the same (6 of 10 episodes resolved)" in mean
    charts = sized.locator(".charts").first.locator("svg").all()
    scales = [chart.locator("text", has_text="%").all_text_contents() for chart in charts]
    assert scales == [["0%", "20%", "40%", "60%", "80%", "100%"]] * 3
    (caption,) = texts(sized, "figcaption:has-text('n_flat') span")
    assert "all rewards of their group were equal" in caption
    assert any(text.startswith("flat: all rewards") for text in texts(sized, ".meanings li"))


@pytest.fixture(scope="module")
def crowded_report(tmp_path_factory):
    folder, long = tmp_path_factory.mktemp("crowded"), "lr=1e-05,algorithm.loss.kind=cispo"
    arms = {"main": 1.0, long: 0.0, "third": 0.5}
    archive = make_archive(folder, arms=arms, samples=4, steps=2, diverged=[("third", 1)])
    assert main(["report", str(archive), "--out", str(folder)]) == 0
    return (folder / "report.html").as_uri()


@on_paper_too
def test_no_verdict_or_interval_of_the_report_is_out_of_view(sized, crowded_report):
    sized.goto(crowded_report)
    assert_whole(sized)
    verdicts = sized.locator(".verdict")
    assert verdicts.count() == sized.locator(".verdict:visible").count() == 3 * 7
    assert (
        sized.evaluate("[...document.querySelectorAll('[id]')].map(e => e.id)").count(
            "episode-2-turn-2"
        )
        == 1
    )
