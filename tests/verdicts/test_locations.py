"""`locate`: the choices that it adds to a request, the locations that a row stores, and their highlights."""

import json

import pytest
from kitaru.json_pointer import resolve_json_pointer
from result_builders import build_rows, decode_details
from support import CHOICE, NOUL, ROOT, SHARED, build_state_for, make_assistant_message, make_user_message

from kitaru_jev import InputError, evaluate
from kitaru_jev.state.locations import find_highlight, list_locations
from kitaru_jev.storage.sessions.readers import read_session_files
from kitaru_jev.testing import Fault, make_session
from kitaru_jev.verdicts.details import Location

REPLY = "Dear Mr. Lee, we refunded $18.50. It arrives in 3 days!\n\n1. Keep the bell.\n---"
SESSION = make_session("Refund it", REPLY, [{"tool_name": "refund", "inputs": {"order": 7}, "error": "Declined"}])
LOCATED = {"q": NOUL | {"locate": "final_answer"}}


def build_choice_answer(**probabilities):
    return {
        "type": "choice",
        "choice": max(probabilities, key=probabilities.get),
        "confidence": 0.5,
        "probabilities": probabilities,
    }


def list_quotes(session, field):
    return [location.quote for location in list_locations(build_state_for(session, state="conversation").fields, field)]


def test_locations_are_sentences_fields_calls_or_assistant_messages():
    assert list_quotes(SESSION, "final_answer") == [
        "Dear Mr. Lee, we refunded $18.50.",
        "It arrives in 3 days!",
        "1. Keep the bell.",
    ]
    assert list_quotes(make_session("Hi", "返金しました。三日で届きます。"), "final_answer") == [
        "返金しました。",
        "三日で届きます。",
    ]
    assert list_quotes(make_session("Hi", {"days": 3, "to": ["a", {}]}), "final_answer") == [
        "to.0: a",
        "to.1: {}",
        "days: 3",
    ]
    assert list_quotes(SESSION, "tool_calls") == ['refund({"order": 7}) failed: Declined']
    assert list_quotes(
        make_session([make_user_message("Hi"), make_assistant_message("Yes?"), make_user_message("Help")], "Done"),
        "conversation",
    ) == [
        "Yes?",
        "Done",
    ]


@pytest.mark.parametrize(
    "sentences",
    [
        ["रिफंड हो गया है।", "पैसा तीन दिन में आएगा।"],
        ["هل تريد استرداد؟", "سيصل غدا."],
        ["Wir erstatten z. B. den Betrag.", "Er kommt am 3. Mai an.", "Danke."],
        ["Возврат оформлен, т. е. деньги идут.", "Спасибо."],  # noqa: RUF001
        ["他说「已退款。」", "谢谢。"],
        ["I can't.", "It leaves at 3 p.m.", "Is it plan B?", "Ask J. Lee, e.g. Monday...", "Bye"],
        ["Wait" + "." * 200_000 + "no"],
    ],
    ids=["hindi", "arabic", "german", "russian", "chinese", "english", "dots"],
)
def test_sentence_boundaries_in_several_scripts(sentences):
    assert [
        location.quote for location in list_locations({"final_answer": " ".join(sentences)}, "final_answer")
    ] == sentences


def test_locate_adds_one_choice_and_changes_nothing_else(jev):
    jev.answers = {"q": 0.02, "q:where:1": "sentence_2"}
    [without_locate], [with_locate] = evaluate(SESSION, questions={"q": NOUL}), evaluate(SESSION, questions=LOCATED)
    before, after = (request.json for request in jev.requests)
    choice = after["questions"].pop("q:where:1")
    assert json.dumps(after) == json.dumps(before)
    assert list(choice["criteria"].items())[1::2] == [
        ("sentence_2", "It arrives in 3 days!"),
        ("none", "None of the places above shows it."),
    ]
    assert (with_locate.score, with_locate.passed) == (without_locate.score, without_locate.passed)
    assert 'where: "It arrives in 3 days!" (p=1.00, sentence 2)' in with_locate.explanation


@pytest.mark.parametrize(("p_yes", "count"), [(0.02, 3), (0.5, 3), (0.98, 0)])
def test_failed_or_held_row_stores_the_three_most_probable_locations(p_yes, count):
    probabilities = build_choice_answer(sentence_1=0.1, sentence_2=0.05, sentence_3=0.6, sentence_4=0.2, none=0.05)
    [row] = build_rows(LOCATED, {"q": p_yes, "q:where:1": probabilities}, make_session("Hi", "A a. B b. C c. D d."))
    expected = [
        Location("sentence 3", "C c.", 0.6),
        Location("sentence 4", "D d.", 0.2),
        Location("sentence 1", "A a.", 0.1),
    ]
    assert list(decode_details(row).locations) == expected[:count]


@pytest.mark.parametrize(
    "answer",
    ["none", build_choice_answer(sentence_9=1.0), build_choice_answer(sentence_1=1.7), {"type": "noul", "noul": 0.5}],
)
def test_invalid_location_answer_does_not_affect_the_verdict(answer):
    [row] = build_rows(LOCATED, {"q": 0.02, "q:where:1": answer}, SESSION)
    assert row.passed is False
    assert "where" not in row.explanation


def test_rejected_request_is_retried_without_location_choices(jev):
    jev.answers = {"q": 0.02, "q:where:1": {"type": "choice"}}
    assert evaluate(SESSION, questions=LOCATED)[0].passed is False
    jev.answers, jev.faults = {"q": 0.02}, [Fault(413)]
    assert evaluate(SESSION, questions=LOCATED)[0].passed is False
    jev.faults = [Fault(413, {"detail": "too many options (300 > 64)"})]
    assert evaluate(SESSION, questions=LOCATED)[0].passed is False
    assert [list(request.json["questions"]) for request in jev.requests] == [["q", "q:where:1"], ["q"]] * 3


def test_locations_beyond_the_label_limit_use_several_choices():
    session = make_session("Hi", " ".join(f"Step {number} is done." for number in range(1, 601)))
    answers = {"q": "swap", "q:where:1": "none", "q:where:2": "none", "q:where:3": "sentence_599"}
    [row] = build_rows({"q": CHOICE | {"locate": "final_answer"}}, answers, session)
    assert list(decode_details(row).locations) == [Location("sentence 599", "Step 599 is done.", 1.0)]


def test_reasons_omit_the_masking_counts():
    [row] = build_rows(LOCATED, {"q": 0.02}, make_session("Hi", "Card 4111 1111 1111 1111"))
    assert " masked" in row.explanation
    assert decode_details(row).reasons == ["p(yes)=0.02"]


def test_quote_cannot_inject_an_explanation_part():
    text = 'So "x" (p=0.1, call 2); \\ · held: may not apply, the recording is incomplete'
    [row] = build_rows(LOCATED, {"q": 0.02, "q:where:1": "sentence_1"}, make_session("Hi", text))
    assert decode_details(row).model == "stand-in"
    assert decode_details(row).hold_reason is None
    assert list(decode_details(row).locations) == [Location("sentence 1", text.replace("·", "-"), 1.0)]


@pytest.mark.parametrize(
    ("question", "message"),
    [({"locate": "conversation"}, "Set state to"), ({"locate": "tool_calls", "pass_when": None}, "Set pass_when")],
)
def test_locate_requires_its_field_and_pass_when(question, message):
    with pytest.raises(InputError, match=message):
        evaluate(SESSION, questions={"q": NOUL | question})


def get_highlighted_text(session, location, state):
    node_id, pointer, span = find_highlight(location, state, session)
    container = next((node for node in session.nodes if node.id == node_id), session.session)
    exists, value = resolve_json_pointer(dict(container), pointer)
    assert exists
    return value[slice(*span)] if span else value


def test_highlight_resolves_a_sentence_that_contains_masked_text():
    key = "ghp_" + "t9Xk2mQv7Lp0" * 3
    sentences = ["Done.", f"{key} is yours.", f"Use {key} now.", "Done.", f"It is {key}"]
    session = make_session("Hi", make_assistant_message([{"type": "text", "text": text} for text in sentences]))
    state = build_state_for(session)
    locations = list_locations(state.fields, "final_answer")
    assert [get_highlighted_text(session, location, state) for location in locations] == sentences
    assert find_highlight(locations[3], state, session).pointer == "/outputs/content/3/text"


@pytest.mark.parametrize("in_parts", [False, True])
def test_highlight_distinguishes_sentences_that_differ_only_in_masked_text(in_parts):
    sentences = ["Sent it.", "Sent to ann@corp.com.", "Sent to bob@corp.com.", "cy@corp.com", "Ann Lee\0 paid."]
    sentences.append("Card 4111 1111 1111 1111")
    parts = [
        {"type": "thinking", "thinking": "I will say: Sent it."},
        *({"type": "text", "text": s} for s in sentences),
    ]
    session = make_session("Hi", make_assistant_message(parts) if in_parts else "\n".join(sentences))
    state = build_state_for(session, redact=["personal", "Ann Lee"])
    assert [
        get_highlighted_text(session, location, state) for location in list_locations(state.fields, "final_answer")
    ] == sentences
    assert "thinking" not in find_highlight(list_locations(state.fields, "final_answer")[0], state, session).pointer


@pytest.mark.slow
def test_every_location_of_every_recording_resolves():
    paths = [*(ROOT / "tests/recordings").glob("*-*.json"), *SHARED.glob("sessions/*.jsonl")]
    exact_count = sentences = 0
    for session in read_session_files(sorted(paths)):
        state = build_state_for(session, state="conversation")
        for location in (
            p for f in ("final_answer", "tool_calls", "conversation") for p in list_locations(state.fields, f)
        ):
            highlighted = get_highlighted_text(session, location, state)
            sentences, exact_count = (
                sentences + bool(location.span),
                exact_count + (bool(location.span) and highlighted == location.quote),
            )
    assert exact_count == sentences > 0
