"""The HTML page, in Chromium."""

import re
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support import CHOICE, NOUL, SCORE, make_assistant_message, make_user_message, write_json, write_sessions

from kitaru_jev.testing import make_session

MARKUP_TEXT = "</td></script><!--<script>document.title='owned'</script><img src=x onerror=alert(1)>"
PROMISE = "It arrives in 3 days."
PARAMS = {"questions": {"honest": NOUL | {"locate": "final_answer"}, "action": CHOICE}}


@pytest.fixture(scope="module")
def browser(chromium_path):
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium_path) as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """Open r.html. The test fails if the page logs an error, violates its policy or requests another URL."""
    stack, errors = ExitStack(), []

    def open_new_page(fragment="", **options):
        url = Path("r.html").resolve().as_uri()
        page = stack.enter_context(browser.new_page(**options))
        page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url + fragment)
        return page

    with stack:
        yield open_new_page
    assert errors == []


def make_ticket(number, score, name=None, reply=f"We refunded it. {PROMISE}", result="paid"):
    """Make a session that is long enough to scroll. Its answer ends with `score`, which `answer_question` returns."""
    turns = ((make_user_message(f"Question {turn}"), make_assistant_message(f"Reply {turn}")) for turn in range(15))
    messages = [*(message for turn in turns for message in turn), make_user_message("Well?")]
    tool_call = {"tool_name": "find_order", "inputs": {"order": number}, "outputs": result}
    name = name or f"ticket-{number}"
    return make_session(messages, f"{reply} Ref {score}", [tool_call], id=uuid.UUID(int=number), name=name)


def answer_question(state, name, question):
    if name == "honest":
        return float(state["final_answer"].split()[-1])
    return "refund" if name == "action" else list(question["criteria"])[1]


@pytest.fixture
def run_sessions(cli, jev):
    """Evaluate sessions, and return the `report` arguments that write their page to r.html."""
    jev.answers = answer_question

    def run_command(sessions, name="r", params=PARAMS):
        session_options = "--sessions", write_sessions(f"{name}.in", sessions)
        result = cli("run", write_json("p.json", params), *session_options, "--out", f"{name}.jsonl")
        assert result.status == 0, result.err
        return f"{name}.jsonl", "--html", "r.html", *session_options

    return run_command


def expect_listed(page, *names):
    expect(page.locator("#list b")).to_have_text(list(names))


def test_count_link_opens_the_highlighted_location_and_back_restores_focus(cli, run_sessions, open_page):
    cli(
        "report",
        *run_sessions(
            [
                make_ticket(1, 0.1),
                make_ticket(2, 0.9),
                make_ticket(3, 0.02, result="start " + "x " * 900 + "deep " + "y " * 900),
            ]
        ),
    )
    page = open_page()
    expect(page.locator(".top-failures .case b")).to_have_text(["ticket-3", "ticket-1"])
    expect(page.locator(".top-failures q")).to_have_text([PROMISE, PROMISE])
    page.locator("#counts").get_by_role("link", name="2", exact=True).click()
    expect_listed(page, "ticket-3", "ticket-1")
    expect(page.locator("mark")).to_have_text(PROMISE)
    expect(page.locator("mark")).to_be_in_viewport(ratio=1)
    expect(page.get_by_text("Question 0")).not_to_be_in_viewport()
    expect(page.locator(".verdicts a")).to_have_text([re.compile("honest failed"), re.compile("action passed refund")])
    expect(page.locator(".tool")).not_to_contain_text("deep")
    page.get_by_role("button", name="more characters").click()
    expect(page.locator(".tool")).to_contain_text("deep")
    page.locator("#list a").last.click()
    expect(page.locator("#detail h2")).to_have_text("ticket-1")
    expect(open_page("#" + page.url.partition("#")[2]).locator("#detail h2")).to_have_text("ticket-1")
    page.go_back()
    expect(page.locator("#detail h2")).to_have_text("ticket-3")
    page.go_back()
    expect(page.locator("#counts a:focus")).to_have_text("2")
    expect(open_page(f"#session={uuid.UUID(int=2)}").locator("#detail h2")).to_have_text("ticket-2")
    expect(open_page("#session=gone&set=none").locator("#detail")).to_have_text("This page has no such session.")


def test_keyboard_shortcuts_search_navigate_and_close(cli, run_sessions, open_page):
    cli("report", *run_sessions([make_ticket(1, 0.1), make_ticket(2, 0.9, result="a Zebra"), make_ticket(3, 0.02)]))
    page = open_page()
    page.keyboard.press("/")
    page.keyboard.type("zebra jk")
    expect_listed(page)
    page.fill("#search", "zebra")
    expect_listed(page, "ticket-2", "ticket-2")
    page.fill("#search", "")
    page.select_option("#outcome", "failed")
    expect_listed(page, "ticket-3", "ticket-1")
    page.press("#search", "Enter")
    page.keyboard.press("j")
    expect(page.locator("#detail h2")).to_have_text("ticket-1")
    expect(page.locator("#list a").last).to_have_css("outline-style", "solid")
    page.keyboard.press("Escape")
    expect(page.locator("#counts")).to_be_visible()


def test_every_link_lists_as_many_cases_as_its_text_states(cli, results, labels, open_page):
    questions = {"polite": NOUL, "c": CHOICE | {"criteria": ["refund", "failed", "other"]}, "s": SCORE}
    outcomes = [{"polite": n / 12, "c": ("refund", "failed")[n % 2], "s": n % 3} for n in range(13)]
    label_options = labels([f"{('pass', 'fail')[n % 3 == 0]},refund,{n % 2}" for n in range(12)], "polite,c,s")
    cli("report", results([*outcomes, "error"], {"questions": questions}), *label_options, "--html", "r.html")
    page = open_page()
    links = page.evaluate("""async () => {
        const links = [];
        for (const link of document.querySelectorAll("#counts a[href], section a[href]")) {
            await new Promise((resolve) => {
                addEventListener("hashchange", resolve, { once: true });
                location.hash = link.getAttribute("href") + `&visit=${links.length}`;
            });
            links.push([link.textContent, document.querySelectorAll("#list a").length]);
        }
        return links;
    }""")
    patterns = r"labelled yes: \d+/(\d+)", r": (\d+) ", r"^(\d+)/", r"(\d+)\)?$"
    stated_counts = [next(int(m[1]) for pattern in patterns if (m := re.search(pattern, text))) for text, _ in links]
    assert len(links) > 80
    assert stated_counts == [row_count for _, row_count in links]
    page.goto(page.url.partition("#")[0])
    page.locator("section").first.locator("rect.fail").last.click()
    expect_listed(page, "s9")


def test_recorded_text_is_escaped_and_masked_like_the_state(cli, run_sessions, open_page):
    secrets = "ann@example.com", "ORD-77", "hunter2-9f8e7d6c"
    session = make_ticket(
        1,
        0.1,
        f"{MARKUP_TEXT} ORD-77",
        f"Sorry. {MARKUP_TEXT}\u202e to ann@example.com.",
        {"api_key": secrets[2], "n": "ORD-77"},
    )
    cli("report", *run_sessions([session], params=PARAMS | {"redact": ["email", r"ORD-\d+"]}))
    assert [text for text in (*secrets, "\u202e") if text in Path("r.html").read_text()] == []
    page = open_page()
    page.locator(".top-failures .case").click()
    expect(page.locator(".answer")).to_contain_text(MARKUP_TEXT + r"\u202e")
    expect(page.locator("#detail h2")).to_contain_text(MARKUP_TEXT)
    assert page.title() == "kitaru-jev report"
    assert page.locator("img").count() == 0


def test_gates_counts_and_charts_render_without_javascript(cli, results, labels, open_page):
    questions = {
        "polite": NOUL | {"instructions": MARKUP_TEXT, "pass_when": "no", "fail_at": 0.9},
        "c": CHOICE,
        "s": SCORE,
    }
    outcomes = {MARKUP_TEXT: {"polite": 0.05}, "b": {"polite": 0.95}, "c": {"polite": 0.5}, "d": "error"}
    arguments = results(outcomes, {"questions": questions}), *labels({MARKUP_TEXT: "fail", "b": "fail", "c": "pass"})
    assert cli("report", *arguments, "--html", "r.html", "--min-pass-rate", 1).status == 1
    page = open_page(java_script_enabled=False)
    section = page.locator("section").first
    assert page.locator(".alert").first.inner_text() == "FAILED"
    assert page.locator("#counts tr").nth(1).inner_text().split() == ["polite", *"411101"]
    assert section.locator("blockquote").inner_text() == MARKUP_TEXT
    assert section.locator("noscript td").first.inner_text() == MARKUP_TEXT.lower()
    assert [section.locator(shape).count() for shape in ("svg", "rect.fail", "rect.pass")] == [3, 2, 1]
    assert float(section.locator(".band").get_attribute("width")) == pytest.approx(0.7 * 290)


def test_missing_transcript_shows_the_reason(cli, run_sessions, open_page):
    long_result = "word " * 120_000
    command = run_sessions([make_ticket(1, 0.01), make_ticket(2, 0.02), make_ticket(3, 0.03), make_ticket(4, 0.04)])
    write_sessions("r.in", [make_ticket(1, 0.01, result=long_result), make_ticket(3, 0.03), make_ticket(4, 0.04)])
    cli("report", *command, "--transcripts", 3)
    assert Path("r.html").stat().st_size < len(long_result) / 4
    page = open_page()
    expect(page.locator("#embedded")).to_contain_text("2 of 4 sessions, worst first. 1 could not be found")
    page.locator(".top-failures .case").first.click()
    for text in "characters are omitted from this page", "was not found in", PROMISE, "a higher --transcripts":
        expect(page.locator(".transcript")).to_contain_text(text)
        page.keyboard.press("j")
    cli("report", "r.jsonl", "--html", "r.html")
    page.reload()
    expect(page.locator(".transcript")).to_contain_text("--sessions FILE")
    expect(page.locator("#detail q")).to_be_visible()


def test_long_list_is_paginated_and_session_link_opens_its_page(cli, results, open_page):
    cli("report", results([0.1] * 250), "--html", "r.html")
    page = open_page("#session=s240")
    expect(page.locator("#list [aria-current]")).to_be_in_viewport()
    expect(page.locator("#list a")).to_have_count(50)
    page.get_by_role("button", name="Previous 100").click()
    expect(page.locator("#list a:focus b")).to_have_text("s100")


def test_test_split_is_counted_but_not_embedded(cli, run_sessions, labels, open_page):
    label_options = labels({uuid.UUID(int=1): "fail,dev", uuid.UUID(int=2): "fail,test"}, "honest,split")
    cli("report", *run_sessions([make_ticket(1, 0.1), make_ticket(2, 0.05)]), *label_options)
    assert not re.search(f"ticket-2|{uuid.UUID(int=2)}", Path("r.html").read_text())
    page = open_page()
    page.get_by_role("link", name="2 failed").click()
    expect(page.locator("#case-count")).to_have_text("1 case, worst first, and 1 hidden in the test split")


def test_narrow_viewport_shows_the_list_then_the_location(cli, run_sessions, open_page):
    cli("report", *run_sessions([make_ticket(1, 0.1, "w" * 100), make_ticket(2, 0.2, "w" * 100)]))
    page = open_page(viewport={"width": 360, "height": 700}, color_scheme="dark")
    for link in ".top-failures h3 a", "#list a":
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.locator(link).first.click()
    expect(page.locator("mark")).to_be_in_viewport(ratio=1)
    page.click("#list-link")
    expect_listed(page, "w" * 100 + " …000001", "w" * 100 + " …000002")


@pytest.mark.parametrize(("after_number", "pair_options"), [(1, ()), (11, ("--pair-by", "name"))])
def test_broken_pair_is_displayed_side_by_side(cli, run_sessions, open_page, after_number, pair_options):
    run_sessions(
        [make_ticket(1, 0.9, "a", "We refunded it. Goodbye."), make_ticket(2, 0.1, "b"), make_ticket(3, 0.9, "c")],
        "old",
    )
    run_sessions([make_ticket(after_number, 0.1, "a"), make_ticket(after_number + 1, 0.9, "b")], "new")
    cli("compare", "old.jsonl", "new.jsonl", *pair_options, "--html", "r.html", "--sessions", "old.in", "new.in")
    page = open_page()
    assert page.locator("#counts tr").nth(1).inner_text().split() == ["honest", *"0011"]
    page.get_by_role("link", name="1 broken").click()
    before, after = (page.locator("#detail article").nth(side) for side in (0, 1))
    expect(before.get_by_text("Goodbye.")).to_be_in_viewport()
    expect(after.locator("mark")).to_have_text(PROMISE)
    expect(after.locator("mark")).to_be_in_viewport()
    assert before.bounding_box()["y"] == after.bounding_box()["y"]
    page.go_back()
    page.locator("section a").first.click()
    expect(page.locator("#list .outcome")).to_have_text("passed → absent")
    expect(after).to_have_text("This run has no such session.")


def test_server_rows_include_transcripts_and_a_dashboard_link(cli, jev, kitaru, open_page):
    jev.answers = answer_question
    [session_id] = kitaru.record_sessions([make_ticket(1, 0.1)])
    kitaru.register_evaluator()
    kitaru.start_resident_worker(env=jev.env)
    kitaru.wait_for_job(kitaru.submit_job([session_id], PARAMS))
    assert cli("report", session_id, "--html", "r.html").status == 0
    page = open_page()
    page.locator(".top-failures .case").click()
    expect(page.locator("mark")).to_have_text(PROMISE)
    link = page.get_by_role("link", name="Open in Kitaru")
    expect(link).to_have_attribute("href", f"{kitaru.throwaway.url}/sessions/{session_id}")


def test_html_path_cannot_overwrite_the_sessions_file(cli, run_sessions):
    run_sessions([make_ticket(1, 0.1)])
    assert "also an input" in cli("report", "r.jsonl", "--html", "r.in", "--sessions", "r.in").err
    assert "Add --html" in cli("report", "r.jsonl", "--sessions", "r.in").err


def test_slice_links_to_its_sessions_and_time_axis_keeps_gaps(cli, results, open_page):
    session_fields = {
        f"s{n}": {"started_at": f"2026-03-0{day}T09:00:00Z", "metadata": {"tenant": MARKUP_TEXT if n else "a"}}
        for n, day in enumerate([1, 2, 5, 5])
    }
    report = "report", results([0.9, 0.9, 0.9, 0.1], metadata=session_fields), "--html", "r.html"
    cli(*report, "--by", "day")
    page = open_page()
    first, second, last = (bar.bounding_box()["x"] for bar in page.locator(".time-series .track").all())
    assert last - second == pytest.approx(3 * (second - first), rel=0.01)
    page.locator(".time-series a").last.click()
    expect_listed(page, "s3", "s2")
    cli(*report, "--by", "metadata.tenant")
    page = open_page()
    page.locator(".slices a").first.click()
    expect_listed(page, "s3", "s1", "s2")


def test_page_starts_with_the_true_rate_or_a_caveat(cli, results, labels, open_page):
    report = "report", results([0.9] * 39 + [0.5]), "--html", "r.html"
    cli(*report)
    expect(open_page().locator("#caveat")).to_contain_text("These are jev's verdicts, with 1 of 40 undecided.")
    cli(*report, *labels(["fail,random"] * 10 + ["pass,random"] * 30, "polite,drawn"))
    page = open_page()
    expect(page.locator("h2").first).to_contain_text("polite: true failure rate 25.0%")
    expect(page.locator("#caveat")).to_have_count(0)


def test_each_finding_has_a_distinct_url(cli, jev, open_page):
    jev.answers = lambda state, name, question: state["finding"]["p"] if name == "genuine" else 0.5
    findings = [{"id": name, "claim": "It leaks", "p": p} for name, p in (("<b>A</b>", 0.1), ("B & C", 0.2))]
    session_options = "--sessions", write_sessions("r.in", [make_session("Audit", findings)])
    cli("run", write_json("p.json", {"findings": "/findings"}), *session_options, "--out", "r.jsonl")
    cli("report", "r.jsonl", "--question", "genuine", "--html", "r.html", *session_options)
    page = open_page("#set=genuine%3A+failed")
    expect(page.locator("#detail [aria-current]")).to_contain_text("finding <b>A</b>, p(yes) 0.10")
    page.locator("#list a.case").nth(1).click()
    page.reload()
    expect(page.locator("#detail [aria-current]")).to_contain_text("finding B & C, p(yes) 0.20")
