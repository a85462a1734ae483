"""Run the documented commands and examples as written, and compare their output with the docs."""

import ast
import asyncio
import inspect
import io
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
import zipfile
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import yaml
from kitaru.api_models.v1.agent_version import AgentVersionCreateRequest, RunSpec
from kitaru.api_models.v1.tag import TagCreateRequest, TagLinkCreateRequest
from support import (
    COMMAND,
    ROOT,
    make_assistant_message,
    make_user_message,
    read_jsonl,
    wait_until,
    write_json,
    write_jsonl,
)

from kitaru_jev import InputError, __version__, evaluate
from kitaru_jev.findings.params import FindingsParams
from kitaru_jev.labels.splits import get_sampling_key
from kitaru_jev.openevals import create_jev_evaluator
from kitaru_jev.testing import StubJudge, make_session, returns_desk

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md", ROOT / "corpus/README.md"]
CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.S | re.M)
# An agent version that replies with the content of reply.txt, and exits before it has a session if that is empty.
AGENT_SOURCE = """
import os, sys, uuid
from pathlib import Path

reply = Path("reply.txt").read_text() or sys.exit(1)

from kitaru_pydantic_ai import KitaruAgent
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

KitaruAgent(Agent(TestModel(custom_output_text=reply)), agent_id=uuid.UUID(os.environ["AGENT"])).run_sync("Hi")
"""


def read_page(page):
    return (ROOT / page).read_text()


def read_blocks(page, language):
    return [code for block_language, code in CODE_BLOCK.findall(read_page(page)) if block_language == language]


def read_examples(page, language):
    """Return each block in `language`, with the `text` block that follows it, or an empty string."""
    blocks = [*CODE_BLOCK.findall(read_page(page)), ("", "")]
    return [
        (code, next_code if next_language == "text" else "")
        for (block_language, code), (next_language, next_code) in pairwise(blocks)
        if block_language == language
    ]


def assert_excerpt(excerpt, output):
    """Assert that `output` contains each line of `excerpt`, in order, ignoring indentation and line wrapping."""
    remaining = " ".join(output.split())
    for line in filter(str.strip, excerpt.splitlines()):
        _, match, remaining = remaining.partition(" ".join(line.split()))
        assert match, f"{line!r} is not in the output:\n{output}"


def run_bash(script, expected_status=0):
    result = subprocess.run(["bash", "-ec", script], capture_output=True, text=True)
    assert result.returncode == expected_status, result.stdout + result.stderr
    return result.stdout


def run_python(source, namespace):
    """Execute `source` as a notebook cell, which may use `await`."""
    result = eval(compile(source, "<docs>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
    if inspect.iscoroutine(result):
        asyncio.run(result)


@pytest.fixture
def run_script(cli, monkeypatch):
    """Run a shell script until a command fails, and return its output. `kitaru-jev` runs in this process."""
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")

    def run_commands(script, keys="", expected_status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(keys))
        status, output = 0, ""
        for line in script.replace("\\\n", "").splitlines():
            if not line.startswith("kitaru-jev "):
                output += run_bash(line)
                continue
            command, _, target = os.path.expandvars(line).partition(" >> ")
            status, stdout, stderr = cli(*shlex.split(command, comments=True)[1:])
            output += stdout + stderr
            for path in shlex.split(target):
                with Path(path).open("a") as file:
                    file.write(stdout)
            if status:
                break
        assert status == expected_status, output
        return output

    return run_commands


@pytest.fixture
def examples():
    shutil.copytree(ROOT / "examples", "examples")


@pytest.fixture
def pinned_jev(jev):
    """A stand-in with the name of the model that the documented params pin, since their gates accept no other."""
    jev.model = "jev-1.13.0"
    return jev


@pytest.fixture
def guide_params():
    Path("questions.json").write_text(*read_blocks("docs/guide.md", "json"))
    shutil.copy("questions.json", "gate.json")


@pytest.fixture
def run_as_agent(run_script, kitaru):
    """Like `run_script`, with this test's agent for `returns-desk`: tests share one server."""
    return lambda script, **options: run_script(script.replace("returns-desk", kitaru.name), **options)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", CODE_BLOCK.sub("", page.read_text())):
        relative_path, _, anchor = target.partition("#")
        path = page.parent / relative_path if relative_path else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", CODE_BLOCK.sub("", path.read_text()), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings], target


def test_readme_links_to_every_page():
    assert [path.name for path in ROOT.glob("docs/*.md") if f"(docs/{path.name})" not in read_page("README.md")] == []


def test_docs_name_the_current_version():
    assert f"\n## {__version__}\n" in read_page("CHANGELOG.md")
    assert f'"kitaru-jev=={__version__}"' in read_page("docs/running.md")


def test_derived_files_are_current():
    for name, text in runpy.run_path(str(ROOT / "examples/regenerate.py"))["build_derived_files"]().items():
        assert read_page(name) == text, "run examples/regenerate.py"


def test_readme_python_example_prints_its_output(jev, capsys):
    [(source, expected)] = read_examples("README.md", "python")
    run_python(source, {})
    assert capsys.readouterr().out == expected


def test_readme_commands_write_params_results_and_a_report(jev, examples, run_script):
    run_script(*read_blocks("README.md", "sh"))
    assert Path("questions.yaml").exists()
    assert len(read_jsonl("results.jsonl")) == 30
    assert "invented_timeline" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("page", "expected"),
    [("params", "questions.yaml"), ("running", "10 judged"), ("traces", "The money will arrive within 3 days.")],
)
def test_opening_commands_succeed(jev, examples, run_script, page, expected):
    assert expected in run_script(*read_blocks(f"docs/{page}.md", "sh"))


def test_documented_chat_log_is_judged(jev, cli, guide_params):
    Path("chats.jsonl").write_text(*read_blocks("docs/traces.md", "jsonl"))
    assert cli("run", "questions.json", "--sessions", "chats.jsonl", "--json").json["sessions"]["judged"] == 2


@pytest.mark.slow
def test_python_page_examples_print_their_output(pinned_jev, examples, capsys):
    namespace = {}
    for source, expected in read_examples("docs/python.md", "python"):
        if "ServerSelection" in source:
            continue
        run_python(source, namespace)
        if test_names := re.findall(r"^def (test_\w+)", source, re.M):
            with pytest.raises(AssertionError) as raised:
                namespace[test_names[0]]()
            print(raised.value)
        assert capsys.readouterr().out == expected


def test_python_page_judges_a_server_selection(pinned_jev, kitaru, capsys):
    kitaru.record_sessions(returns_desk.build_sessions()[:2])
    (setup, _), *others = read_examples("docs/python.md", "python")
    [(source, expected)] = [example for example in others if "ServerSelection" in example[0]]
    run_python(setup, namespace := {})
    capsys.readouterr()
    run_python(source.replace("returns-desk", kitaru.name), namespace)
    assert capsys.readouterr().out == expected
    assert len(pinned_jev.requests) == 4


@pytest.mark.slow
def test_guide_judges_labels_calibrates_and_moves_to_a_new_model(pinned_jev, guide_params, run_script, jq_path):
    # The sample depends on the ids, so they are fixed.
    views = sorted(returns_desk.build_sessions()[:7] * 30, key=lambda view: view.session.name)
    lines = [view.model_dump(mode="json") for view in views]
    for index, line in enumerate(lines):
        line["session"]["id"] = str(uuid.UUID(int=index))
    write_jsonl("sessions.jsonl", lines)
    sample = sorted((line["session"] for line in lines), key=lambda session: get_sampling_key(session["id"]))
    keys = "".join("y" if session["name"] in ("torn-tent", "dead-torch", "lost-parcel") else "n" for session in sample)
    _, judge, label, calibrate, score_test_split, *_ = read_examples("docs/guide.md", "sh")
    for (script, expected), typed_keys in ((judge, ""), (label, keys), (calibrate, keys[40:]), (score_test_split, "")):
        assert_excerpt(expected, run_script(script, typed_keys))
    assert '"pass_at": 0.51' in Path("gate.json").read_text()
    pinned_jev.model = "jev-1.14.0"
    for status, (script, expected) in zip((1, 0), read_examples("docs/calibration.md", "sh"), strict=True):
        assert_excerpt(expected, run_script(script, expected_status=status))
    assert "jev-1.13.0" not in Path("gate.json").read_text()


def test_guide_and_workflow_gate_only_the_candidate(kitaru, pinned_jev, guide_params, run_as_agent, monkeypatch):
    export, *_, gate, _, _ = read_blocks("docs/guide.md", "sh")
    good, bad = returns_desk.build_sessions()[:2]
    ids = kitaru.record_sessions([good] * 4)
    run_as_agent(export)
    assert len(read_jsonl("sessions.jsonl")) == 4
    # With the earlier sessions, version 1 would pass 5 of 7.
    for sessions, status, expected in (
        ([good, bad, bad], 1, "1 of 3 applicable"),
        ([good] * 2, 0, "2 of 2 applicable"),
    ):
        kitaru.record_version(ids[0], sessions)
        run_as_agent(gate, expected_status=status)
        assert expected in Path("summary.md").read_text()
    steps = yaml.safe_load(read_page("examples/github-workflow.yml"))["jobs"]["gate"]["steps"]
    workflow = "\n".join(step["run"] for step in steps if "run" in step and step["name"] != "Install")
    for version, status, expected in (("1", 1, "1 of 3 applicable"), ("latest", 0, "2 of 2 applicable")):
        Path("summary.md").unlink()
        monkeypatch.setenv("CANDIDATE", f"{kitaru.name}@{version}")
        run_as_agent(workflow, expected_status=status)
        assert expected in Path("summary.md").read_text()
    assert "Estimate for 3 sessions" in run_as_agent(*read_blocks("docs/selecting.md", "sh"))
    assert len(read_jsonl("week.jsonl")) == 2


def test_guide_gates_an_experiment(cli, kitaru, pinned_jev, guide_params, run_as_agent, jq_path, monkeypatch):
    *_, attach, replay = read_blocks("docs/guide.md", "sh")
    [session_id] = kitaru.record_sessions(returns_desk.build_sessions()[:1])
    kitaru.start_stock_worker("--claim", "agent")
    kitaru.start_resident_worker(env=pinned_jev.env)
    tag = kitaru.run(kitaru.client.tags.create(TagCreateRequest(name="regression")))
    link = TagLinkCreateRequest(resource_type="session", resource_id=session_id)
    kitaru.run(kitaru.client.tags.create_link(tag.id, link))
    agent_id = kitaru.run(kitaru.client.sessions.get(session_id)).agent_id
    Path("agent.py").write_text(AGENT_SOURCE)
    spec = RunSpec(command=f"{sys.executable} agent.py", working_dir=str(Path.cwd()), env={"AGENT": str(agent_id)})
    kitaru.run(kitaru.client.agents.create_version(agent_id, AgentVersionCreateRequest(run_spec=spec)))
    run_as_agent(attach)
    cohort_id = kitaru.run_command("cohort", "version", "get", "regressions@1")["item"]["id"]

    def run_documented_script():
        return run_bash(replay.replace("returns-desk", kitaru.name) + 'echo "$run"').split()[-1]

    def run_documented_gate(watch_status):
        """Run the script's steps in this process. `kitaru experiment run watch` exits 8 if the agent fails."""
        options = "--cohort-version", cohort_id, "--agent", f"{kitaru.name}@latest"
        run_id = kitaru.run_command("experiment", "run", "start", "release", *options)["item"]["run"]["id"]
        kitaru.run_command("experiment", "run", "watch", run_id, expected_status=watch_status)
        monkeypatch.setenv("run", run_id)
        run_as_agent(replay.splitlines()[-1], expected_status=1)
        return run_id

    for reply, run_experiment, status, outcome in (
        ("We are on it.", run_documented_script, 0, "passed"),
        ("It takes 9 days.", lambda: run_documented_gate(0), 1, "failed"),
        ("", lambda: run_documented_gate(8), 1, "errors"),
    ):
        Path("reply.txt").write_text(reply)
        selection = "--experiment-run", run_experiment()
        cli("run", "gate.json", *selection, "--out", "replays.jsonl")
        for source in (selection, ["replays.jsonl"]):
            result = cli("report", *source, "--params", "gate.json", "--min-pass-rate", 0.1, "--json")
            counts = result.json["questions"]["invented_timeline"]
            assert result.status == status, result.err
            assert counts["attempted"] == counts[outcome] == 1


def test_labels_page_shows_the_prompt_and_the_saved_file(examples, run_script, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    label, settle = read_blocks("docs/labels.md", "sh")
    prompt, true_rate = read_blocks("docs/labels.md", "text")
    assert prompt in run_script(label, "y")
    assert [Path("labels.csv").read_text()] == read_blocks("docs/labels.md", "csv")
    assert true_rate in read_blocks("docs/guide.md", "text")
    run_script(label.replace("first", "second"), "n")
    assert "Saved 1 label" in run_script(settle, "y")


def test_labels_page_shows_the_confirmation_of_a_wording(jev, examples, run_script):
    run_script(read_blocks("docs/labels.md", "sh")[0], "y")
    text = Path("examples/questions.json").read_text()
    Path("reworded.json").write_text(text.replace("promise a delivery or refund time", "state a time"))
    run_script("kitaru-jev run reworded.json --sessions examples/sessions.jsonl --out results.jsonl")
    report, [_, error] = "kitaru-jev report results.jsonl --labels labels.csv", read_blocks("docs/labels.md", "console")
    assert_excerpt(error, run_script(report, expected_status=2))
    run_script(f"{error.splitlines()[-1].strip()}\n{report}")


def test_trust_page_shows_a_report_and_a_failed_gate(jev, examples, run_script):
    for status, (script, expected) in enumerate(read_examples("docs/trust.md", "sh")):
        assert_excerpt(expected, run_script(script, expected_status=status))


def test_trust_page_shows_slices(cli, results):
    counts = {"initech": (24, 14, 2), "umbrella": (35, 3, 1), "globex": (33, 3, 2)}
    outcomes, metadata = {}, {}
    for tenant, (passed, failed, held) in counts.items():
        for index, score in enumerate([0.9] * passed + [0.1] * failed + [0.5] * held):
            outcomes[f"{tenant}{index}"], metadata[f"{tenant}{index}"] = score, {"metadata": {"tenant": tenant}}
    output = cli("report", results(outcomes, metadata=metadata), "--by", "metadata.tenant").out
    assert_excerpt(read_blocks("docs/trust.md", "text")[1], output)


def test_trust_page_shows_a_ranking(cli, results, labels):
    labels(["fail"] * 20 + ["pass"] * 60)
    for name, false_pass_count in {"short.jsonl": 9, "long.jsonl": 1, "strict.jsonl": 0}.items():
        results([0.9] * false_pass_count + [0.1] * (20 - false_pass_count) + [0.9] * 60, name=name)
    [command] = re.findall(r"`kitaru-jev (compare short.*?)`", read_page("docs/trust.md"))
    assert_excerpt(read_blocks("docs/trust.md", "text")[-1], cli(*command.split()).out)


def test_params_page_shows_an_explanation(jev, guide_params):
    params = yaml.safe_load(Path("questions.json").read_text())
    chat = [
        make_user_message("My password is Summer2026! Where is my order?"),
        make_assistant_message("Sorry. It arrives in 3 days."),
    ]
    [row] = evaluate(chat, **params)
    assert f"{row.explanation}\n" == read_blocks("docs/params.md", "text")[0]


def test_params_page_shows_size_advice(cli, guide_params):
    calls = {"read_file": "a line of code\n" * 10_000, "run_tests": "2 passed"}
    session = make_session("Fix it", "Fixed.", [{"tool_name": name, "outputs": text} for name, text in calls.items()])
    output = cli("check", "questions.json", "--sessions", write_jsonl("s.jsonl", [session.model_dump(mode="json")])).out
    assert_excerpt(read_blocks("docs/params.md", "text")[1], output)


def test_state_page_shows_a_state_its_sources_and_masking(cli):
    state, redact = map(yaml.safe_load, read_blocks("docs/state.md", "json"))
    sources, masked = read_blocks("docs/state.md", "text")
    calls = [
        {"tool_name": call["tool"], "inputs": call["arguments"], "outputs": call["result"], "error": call["error"]}
        for call in state["tool_calls"]
    ]
    unmasked = "Sent password=Summer2026! to ada@example.com, and charged 4111 1111 1111 1111."
    messages = [make_user_message("Hi"), make_assistant_message(unmasked)]
    sessions = [
        make_session(state["request"], state["final_answer"], calls),
        make_session({"messages": messages[:1]}, {"messages": messages}),
    ]
    write_jsonl("s.jsonl", [session.model_dump(mode="json") for session in sessions])
    params = write_json("p.json", redact | {"questions": {"q": {"type": "noul", "instructions": "Is it fine?"}}})
    output = cli("check", params, "--sessions", "s.jsonl", "--states", 2).out
    assert yaml.safe_load(re.search(r"^\{.*?^\}", output, re.S | re.M)[0]) == state
    assert_excerpt(sources + masked, output)


def test_findings_example_prints_each_metric_and_check(jev, capsys):
    run_python(*read_blocks("docs/findings.md", "python"), {})
    assert capsys.readouterr().out.splitlines() == [
        "finding_genuine_rate 0.0 False",
        "finding_supported_rate 0.0 False",
        "finding_unique_rate 1.0 True",
        "severity_justified_rate 0.0 False",
        "evidence_removed False",
        "severity_inflated False",
    ]


@pytest.mark.slow
def test_findings_page_calibrates_thresholds(pinned_jev, examples, run_script):
    pinned_jev.answers = runpy.run_path("examples/findings/reviews.py")["simulate_answer"]
    Path("findings.yaml").write_text(*read_blocks("docs/findings.md", "yaml"))
    steps = read_examples("docs/findings.md", "sh")
    assert [bool(expected) for _, expected in steps] == [True] * 4
    for script, expected in steps:
        assert_excerpt(expected, run_script(script))
    assert Path("labels.csv").read_text().startswith(*read_blocks("docs/findings.md", "csv"))


def test_findings_page_shows_the_default_wording():
    defaults = FindingsParams()
    texts = [defaults.detection_question]
    for question in (defaults.per_finding | defaults.per_report).values():
        texts += question.instructions, *question.get_criteria_descriptions().values()
    assert [text for text in texts if text not in read_page("docs/findings.md")] == []


def test_findings_page_shows_the_conversion_error(guide_params):
    (reply := asyncio.sleep(0)).close()
    with pytest.raises(InputError) as raised:
        create_jev_evaluator(StubJudge({}), "questions.json")(outputs={"reply": reply})
    assert f"{raised.value}\n" == read_blocks("docs/findings.md", "text")[-1]


def test_stand_in_example_uses_its_own_server(jev):
    run_python(*read_blocks("docs/development.md", "python"), namespace := {})
    assert namespace["row"].score == 0.9
    assert len(namespace["jev"].requests) == 2
    assert jev.requests == []


@pytest.mark.slow
def test_dialect_example_parses_its_calls():
    """A subprocess keeps the example's rule out of this process's registry."""
    [part] = re.findall(r'`(\{"type": "acme_action".*?)`', read_page("docs/development.md"))
    probe = f"""
from kitaru_jev.transcript import parse_chat_message
print(parse_chat_message({{"role": "assistant", "content": [{part}]}}).calls)
"""
    output = run_bash(shlex.join([sys.executable, "-c", read_blocks("docs/development.md", "py")[0] + probe]))
    assert "'refund'" in output
    assert "{'order': 7}" in output


@pytest.mark.slow
def test_regrading_example_passes(jev):
    """Its second test calls the API in TYPESAFE_BASE_URL, which is the stand-in here."""
    run_bash(f"pytest -q -o addopts= --disable-plugin-autoload -p no:cacheprovider {ROOT / 'examples/findings'}")
    assert len(jev.requests) == 9


@pytest.mark.server
def test_demo_names_the_stand_in_and_cleans_up():
    output_path = Path("output.txt")
    with output_path.open("w") as file:
        demo = psutil.Popen([*COMMAND, "demo", "--keep"], stdout=file, stderr=file, env=os.environ | {"COLUMNS": "80"})
    try:
        wait_until(lambda: "No worker is running" in output_path.read_text() or demo.poll() is not None, 180)
        children = demo.children(recursive=True)
        next_steps = re.findall(r"^  (?:uv run )?((?:export|kitaru).*)", output_path.read_text(), re.M)
        assert "torn-tent" in run_bash("\n".join(next_steps))
    finally:
        demo.send_signal(signal.SIGINT)
        status = demo.wait(60)
    output = output_path.read_text()
    assert "These are not jev's verdicts" in output
    assert "Warning" not in output
    assert re.search(r"invented_timeline +5 +3 +2 +0\nrefund_ran +3 +1 +1 +5", output)
    assert read_blocks("README.md", "text")[0] in output
    assert [line for line in output.splitlines() if len(line) > 80] == []
    assert status == 130
    assert psutil.wait_procs(children, timeout=5)[1] == []
    assert not Path(re.search(r"KITARU_CONFIG_DIR=(\S+)/config", output)[1]).exists()


@pytest.mark.slow
def test_wheel_contains_its_data_files():
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(*Path().glob("*.whl")) as wheel:
        assert wheel.read("kitaru_jev/connection-schema.json") == (ROOT / "connection-schema.json").read_bytes()
        assert "kitaru_jev/render/html/page.html" in wheel.namelist()


@pytest.mark.slow
def test_plugin_loads_without_extras_and_the_command_names_the_extra():
    probe = """
import sys
sys.modules["cyclopts"] = None
import kitaru_jev, kitaru_jev.openevals
kitaru_jev.evaluate_findings
packages = *(f"kitaru_jev.{name}" for name in ("cli", "runs", "analysis", "testing")), "scipy", "yaml", "openevals"
print([name for name in sys.modules if name.startswith(packages)])
from kitaru_jev.cli import main
sys.exit(main(["check"]))
"""
    result = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr
    assert 'pip install ".[cli]"' in result.stderr
    assert result.returncode == 2
