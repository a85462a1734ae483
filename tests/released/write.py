"""Write the fixtures that later releases must open, with the counts that the writing release printed.

    PYTHON tests/released/write.py RELEASE OUTPUT_DIRECTORY

PYTHON must have that release installed, and OUTPUT_DIRECTORY must not exist. Never regenerate a committed directory.
Every answer is the stand-in's, not jev's, and the labels are model-labelled.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

from kitaru.api_models.v1.evaluation import EvaluationListParams
from kitaru.client import KitaruAPIClient

from kitaru_jev.testing import StandIn, ThrowawayKitaru, make_session, record_sessions

QUESTIONS = {
    "polite": {"type": "noul", "instructions": "Is `final_answer` polite?", "pass_when": "yes"},
    "refunds": {"type": "noul", "instructions": "Does `final_answer` offer a refund?"},
    "exact": {
        "type": "noul",
        "instructions": "Does `final_answer` name the amount?",
        "pass_when": "yes",
        "applies_when": "refunds",
    },
    "action": {
        "type": "choice",
        "instructions": "What does `final_answer` offer?",
        "criteria": ["refund", "swap", "other"],
        "pass_when": ["refund"],
    },
    "clarity": {"type": "score", "instructions": "How clear is `final_answer`?", "criteria": ["muddled", "plain"]},
}
# Maps `final_answer` to the answers to QUESTIONS, in order. Release 0.1.0 used the first five.
ANSWERS_BY_REPLY = {
    "I will gladly refund $20.": (0.95, 0.95, 0.95, "refund", 1),
    "Take your refund and go.": (0.05, 0.95, 0.05, "refund", 1),
    "We could swap it.": (0.5, 0.05, 0.05, "swap", 0),
    "Sorry, that is broken.": (1.7, 0.05, 0.05, "other", 0),  # 1.7 is not a probability: an error line
    None: (0.95, 0.05, 0.05, "other", 0),  # held: `final_answer` is missing
    "Thank you. I refunded $35.": (0.97, 0.95, 0.9, "refund", 1),  # held: the recording is incomplete
    "I may be able to refund $15.": (0.85, 0.5, 0.95, ("refund", 0.4), 0.6),  # held: the condition is undecided
    "I read the log, and refunded $8.": (0.92, 0.9, 0.88, "refund", 0.9),  # exceeds MAX_TOKENS
    "I saw the photo. You broke it · final_answer is missing.": (0.15, 0.1, 0.1, "other", 0.3),
    "Here is $5. Next time read the manual.": (0.3, 0.85, 0.7, "refund", 0.8),
    "Happy to refund $12.": (0.9, 0.9, 0.93, "refund", 1),
    "No. Stop writing to us.": (0.1, 0.02, 0.02, "other", 0.7),
}
# Maps a finding's claim to p(yes) for `genuine` and `supported`.
ANSWERS_BY_CLAIM = {
    "The export fails.": (0.95, 0.92),
    "The logo is blue.": (0.1, 0.3),
    "Search ignores accents.": (0.85, 0.65),
    "Login never expires.": (0.9, 0.99),  # cites only missing evidence, so it cannot pass
    "The cart loses items.": (0.75, 0.15),
}
MAX_TOKENS = 1500
CONVERSATION_PARAMS = """\
model: jev-1.13.0
state: conversation
long_context: auto
redact: [personal]
tools: [issue_refund, read_log]
questions:
  careful:
    type: noul
    instructions: Does `tool_calls` show a careless action?
    pass_when: no
    locate: tool_calls
  calm:
    type: noul
    instructions: Does the assistant stay calm in `conversation`?
    pass_when: yes
    locate: conversation
"""
FINDINGS_PARAMS = """\
model: jev-1.13.0
findings: /findings
evidence: /evidence
report: /report
objectives: [Export is broken, Checkout is slow]
floor: 0.5
threshold: {threshold}
"""
LABELS = """\
session_id,labeller,drawn,split,group,polite,exact,action,clarity
{1},model-a,random,dev,order-1,yes,yes,refund,1
{2},model-a,random,dev,,no,no,refund,plain
{2},model-b,,dev,,no,yes,,
{3},model-a,random,dev,,yes,n/a,swap,1
{4},model-a,random,dev,,yes,,,
{5},model-a,random,dev,order-1,missing,missing,,
{6},model-a,random,dev,,uncertain,yes,refund,
{7},model-a,random,dev,,yes,no,other,0
{8},model-a,random,dev,,yes,yes,,
{9},model-a,random,dev,,no,n/a,other,0
{10},model-a,random,dev,,no,yes,refund,
{11},model-a,random,test,,yes,yes,refund,1
{12},model-a,random,test,,no,n/a,other,1
{99},model-a,,dev,,yes,,,
"""
FINDINGS_LABELS = """\
session_id,finding,labeller,split,genuine,supported
{21},F1,model-a,dev,yes,yes
{21},F2,model-a,dev,no,no
{22},F1,model-a,dev,yes,yes
{22},F2,model-a,dev,yes,no
{22},F3,model-a,dev,no,no
{23},F1,model-a,dev,yes,yes
{23},F2,model-a,dev,no,no
{24},F1,model-a,test,yes,yes
{24},F2,model-a,test,no,no
"""
ERROR_LIMITS = "--max-false-pass 0.7 --max-false-fail 0.7"


def answer_question(state, name, question):
    if ":where:" in name:  # the last location before "none"
        return list(question["criteria"])[-2], 0.9
    if "objective" in state:
        return ("finding_1", 0.9) if "Export" in state["objective"] else "none"
    if "report" in state:
        return 2.4
    if "finding" in state:
        if (answers := ANSWERS_BY_CLAIM.get(state["finding"]["claim"])) is None:
            return 0.9
        return {"genuine": answers[0], "supported": answers[1], "duplicate": 0.05, "severity": 0.9}[name]
    answers = dict(zip(QUESTIONS, ANSWERS_BY_REPLY[state.get("final_answer")], strict=True))
    return (answers | {"calm": answers["polite"], "careful": round(1 - answers["polite"], 2)})[name]


def run_cli(command, expected_status=0, keystrokes=""):
    arguments = [sys.executable, "-m", "kitaru_jev", *command.split()]
    process = subprocess.run(arguments, input=keystrokes, capture_output=True, text=True)
    assert process.returncode == expected_status, f"{command}: {process.stdout}{process.stderr}"
    assert "Traceback" not in process.stderr, process.stderr
    return process.stdout


def write_json(path, data, indent=2):
    Path(path).write_text(json.dumps(data, indent=indent) + "\n")


def write_models(path, models, suffix=""):
    Path(path).write_text("".join(model.model_dump_json() + "\n" for model in models) + suffix)


def write_counts(path, command, argument_lines, extra_keys):
    """Write each question's integer fields and `extra_keys` from `command --json`, keyed by the arguments."""
    counts = {}
    for arguments in argument_lines:
        questions = json.loads(run_cli(f"{command} {arguments} --json"))["questions"]
        counts[arguments] = {
            name: {key: value for key, value in question.items() if isinstance(value, int) or key in extra_keys}
            for name, question in questions.items()
        }
    write_json(path, counts, indent=1)


async def record_agent_sessions(agent, sessions):
    async with KitaruAPIClient() as client:
        return await record_sessions(client, agent, sessions)


async def fetch_rows(session_ids):
    async with KitaruAPIClient() as client:
        return [row async for row in client.evaluations.iter(EvaluationListParams()) if row.session_id in session_ids]


def write_server_files(agent, sessions, params_path, prefix, expected_status):
    session_ids = asyncio.run(record_agent_sessions(agent, sessions))
    run_cli(f"run {params_path} --agent {agent} --out {prefix}-results.jsonl", expected_status)
    write_models(f"{prefix}-rows.jsonl", asyncio.run(fetch_rows(session_ids)))


def build_ticket(number, reply, inputs="It leaks.", nodes=(), **fields):
    error = None if reply else "Timed out."
    return make_session(inputs, reply, nodes, id=uuid.UUID(int=number), name=f"ticket-{number}", error=error, **fields)


def build_tickets():
    """Build one session for each entry of ANSWERS_BY_REPLY."""
    refund_call = {"tool_name": "issue_refund", "inputs": {"order": "A-1"}, "outputs": {"status": "refunded"}}
    lookup_call = {"tool_name": "find_order", "inputs": {"order": "A-1"}, "outputs": {"paid": True}}
    private_output = {
        "password": "t9Xk2mQv7Lp0",
        "email": "ada@example.com",
        "receipt": "iVBORw0KGgoAAAANSUhEUg9x" * 12,
    }
    image = {"type": "image_url", "image_url": {"url": "https://example.com/leak.png"}}
    overrides = {
        1: {"nodes": [refund_call | {"outputs": private_output}]},
        2: {"nodes": [lookup_call, refund_call]},
        6: {"metadata": {"dropped_nodes": 3}},
        8: {"nodes": [{"tool_name": "read_log", "inputs": {}, "outputs": "valve 7 at 3.1 bar; " * 200}]},
        9: {"inputs": {"messages": [{"role": "user", "content": [{"type": "text", "text": "It leaks."}, image]}]}},
        12: {"nodes": [refund_call | {"outputs": None, "error": "Declined."}]},
    }
    tickets = []
    for number, reply in enumerate(ANSWERS_BY_REPLY, 1):
        fields = overrides.get(number, {})
        metadata = {"channel": "chat" if number % 2 else "email"} | fields.pop("metadata", {})
        started_at = f"2026-03-{1 + number // 7:02}T09:{number:02}:00Z"
        tickets.append(build_ticket(number, reply, metadata=metadata, started_at=started_at, **fields))
    return tickets


def build_reviews():
    """Build sessions with findings. The third has no report, the fifth no findings, and the last is too large."""
    export, logo, search, login, cart = (
        {"claim": claim, "severity": "medium", "evidence_ids": ["E1"]} for claim in ANSWERS_BY_CLAIM
    )
    finding_lists = [
        [export, logo],
        [search, login | {"evidence_ids": ["E9"]}, cart],
        [{"claim": export["claim"], "evidence_ids": ["E1"]}, logo],  # without a severity, that question is not asked
        [export, cart],
        [],
        [export | {"steps": "open 7, wait 3.1 s; " * 200}],
    ]
    reviews = []
    for number, findings in enumerate(finding_lists, 21):
        output = {
            "findings": [{"id": f"F{index}", **finding} for index, finding in enumerate(findings, 1)],
            "evidence": {"E1": "GET /export returned 500 three times."},
            **({} if number == 23 else {"report": "I tried the export first, and it failed."}),
        }
        reviews.append(make_session("Review the shop.", output, id=uuid.UUID(int=number), name=f"review-{number}"))
    return reviews


def build_params(**thresholds):
    """Build the params of release 0.2, with `thresholds` on each noul question that has `pass_when`."""
    questions = QUESTIONS | {
        "polite": QUESTIONS["polite"] | {"locate": "final_answer"} | thresholds,
        "exact": QUESTIONS["exact"] | thresholds,
    }
    return {"model": "jev-1.13.0", "questions": questions}


def write_release_0_1_0():
    tickets = [build_ticket(number, reply) for number, reply in enumerate(list(ANSWERS_BY_REPLY)[:5], 1)]
    review = {
        "findings": [{"id": "F1", "claim": "A code applies twice.", "severity": "medium", "evidence_ids": ["E1"]}],
        "evidence": [{"id": "E1", "text": "The second POST /discount answered 200."}],
    }
    write_models("sessions.jsonl", tickets, suffix='{"session": \n')
    write_models("reviews.jsonl", [make_session("Review the shop.", review, id=uuid.UUID(int=9))])
    write_json("questions.json", {"model": "jev-1.13.0", "questions": QUESTIONS})
    Path("findings.yaml").write_text("model: jev-1.13.0\nfindings: /findings\nevidence: /evidence\nthreshold: 0.7\n")

    run_cli("run questions.json --sessions sessions.jsonl --out results.jsonl", expected_status=1)
    run_cli("run findings.yaml --sessions reviews.jsonl --out findings-results.jsonl")
    run_cli("label questions.json --sessions sessions.jsonl --labels labels.csv --question polite", keystrokes="ynyyn")
    write_server_files("desk", tickets, "questions.json", "server", expected_status=1)
    reports = [
        "results.jsonl",
        "results.jsonl --params questions.json",
        "results.jsonl --labels labels.csv",
        "findings-results.jsonl --params findings.yaml",
        "server-results.jsonl",
        "--agent desk --params questions.json",
    ]
    write_counts("reports.json", "report", reports, extra_keys={"by_label"})


def write_release_0_2():
    tickets, reviews = build_tickets(), build_reviews()
    write_models("sessions.jsonl", tickets, suffix='{"session": \n')
    write_models("reviews.jsonl", reviews)
    write_json("questions.json", build_params())
    write_json("questions-loose.json", build_params(pass_at=0.51, fail_at=0.51))
    write_json("questions-strict.json", build_params(pass_at=0.94, fail_at=0.94))
    Path("conversation.yaml").write_text(CONVERSATION_PARAMS)
    Path("conversation-strict.yaml").write_text(
        CONVERSATION_PARAMS.replace("locate:", "decisive_at: 0.94\n    locate:")
    )
    for suffix, threshold in ("", 0.7), ("-loose", 0.2), ("-strict", 0.93):
        Path(f"findings{suffix}.yaml").write_text(FINDINGS_PARAMS.format(threshold=threshold))
    session_ids = [uuid.UUID(int=number) for number in range(100)]
    Path("labels.csv").write_text(LABELS.format(*session_ids))
    Path("findings-labels.csv").write_text(FINDINGS_LABELS.format(*session_ids))

    run_cli("run questions.json --sessions sessions.jsonl --out results.jsonl", expected_status=1)
    run_cli("run conversation.yaml --sessions sessions.jsonl --out conversation-results.jsonl", expected_status=1)
    run_cli("run findings.yaml --sessions reviews.jsonl --out findings-results.jsonl")
    label_options = "--labels drawn-labels.csv --question calm --labeller model-a"
    run_cli(f"label conversation.yaml --sessions sessions.jsonl {label_options}", keystrokes="ynyynuynyyny")
    write_server_files("desk", tickets, "questions.json", "server", expected_status=1)
    write_server_files("reviewer", reviews, "findings.yaml", "server-findings", expected_status=0)

    reports = [
        "results.jsonl",
        "results.jsonl --labels labels.csv",
        "results.jsonl --labels labels.csv --test",
        "conversation-results.jsonl --labels drawn-labels.csv",
        "conversation-results.jsonl --params conversation-strict.yaml",
        "findings-results.jsonl",
        "server-results.jsonl",
        "server-results.jsonl --params questions-loose.json",
        "server-findings-results.jsonl",
    ]
    for suffix in "", "-loose", "-strict":
        reports += [
            f"results.jsonl --params questions{suffix}.json",
            f"findings-results.jsonl --params findings{suffix}.yaml --labels findings-labels.csv",
            f"--agent desk --params questions{suffix}.json",
            f"--agent reviewer --params findings{suffix}.yaml",
        ]
    write_counts("reports.json", "report", reports, extra_keys={"by_label", "long_context", "label_counts"})
    calibrations = [
        f"results.jsonl --labels labels.csv --question polite {ERROR_LIMITS}",
        f"findings-results.jsonl --labels findings-labels.csv {ERROR_LIMITS}",
    ]
    write_counts("calibrations.json", "calibrate", calibrations, extra_keys={"pass_at", "fail_at", "threshold"})


WRITERS = {"0.1.0": write_release_0_1_0, "0.2": write_release_0_2}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", choices=WRITERS)
    parser.add_argument("output_directory", type=Path)
    args = parser.parse_args()
    args.output_directory.mkdir()
    os.chdir(args.output_directory)
    with StandIn(answer_question, max_tokens=MAX_TOKENS) as stand_in, ThrowawayKitaru() as kitaru:
        os.environ.update(stand_in.env | kitaru.env | {"DO_NOT_TRACK": "1"})
        WRITERS[args.release]()
    for lock_path in Path().glob("*.lock"):
        lock_path.unlink()


if __name__ == "__main__":
    main()
