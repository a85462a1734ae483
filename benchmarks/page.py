"""Time to write an HTML report of 10,000 cases, and to open and use it in Chromium."""

import json
import random
import shutil
import statistics
import tempfile
from contextlib import chdir
from pathlib import Path

from common import COMMAND, PARAMS, measure_command, measure_seconds, print_table, start_stand_in, write_sessions
from playwright.sync_api import sync_playwright

CASE_COUNT = 10_000


def answer_randomly(state, name, question):
    rng = random.Random(state["final_answer"])
    return rng.choice(list(question["criteria"])) if question["type"] == "choice" else round(rng.random(), 2)


def measure_interactions(browser):
    """Return the seconds to open the page, click a count and search, each until the next frame."""
    with browser.new_page() as page:

        def measure_action(action):
            return measure_seconds(lambda: (action(), page.evaluate("new Promise(requestAnimationFrame)")))

        return (
            measure_action(lambda: page.goto(Path("r.html").resolve().as_uri())),
            measure_action(lambda: (page.click("#counts a"), page.wait_for_selector("#list a"))),
            measure_action(lambda: page.fill("#search", "parcel boots")),
        )


def measure_pages(browser):
    for label, *options in ("none",), ("200", "--sessions", "s.jsonl"):
        write_seconds, _ = measure_command(COMMAND, "report", "r.jsonl", "--html", "r.html", *options)
        medians = map(statistics.median, zip(*(measure_interactions(browser) for _ in range(5)), strict=True))
        yield f"{CASE_COUNT:,}", label, write_seconds, Path("r.html").stat().st_size / 1e6, *medians


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, start_stand_in(answers=answer_randomly) as env, chdir(directory):
        question = PARAMS["questions"]["invented_timeline"] | {"locate": "final_answer"}
        Path("p.json").write_text(json.dumps({"questions": {"invented_timeline": question}}))
        sessions_path = write_sessions(Path("s.jsonl"), CASE_COUNT)
        measure_command(COMMAND, "run", "p.json", "--sessions", sessions_path, "--out", "r.jsonl", env=env)
        with sync_playwright() as driver, driver.chromium.launch(executable_path=shutil.which("chromium")) as browser:
            columns = ["cases", "transcripts", "write, s", "MB", "open, s", "click a count, s", "search, s"]
            print_table(columns, measure_pages(browser))
