"""Loading of JSON and YAML params files."""

import json
from pathlib import Path

import pytest

from kitaru_jev import InputError
from kitaru_jev.storage.files.params import load_rubric

YAML = """\
compact: no
questions:
  tone:
    type: noul
    instructions: Is it polite?
    pass_when: no
    decisive_at: 0.9
    criteria: {yes: Polite, False: Rude}
  404:
    type: choice
    instructions: Was it found?
    criteria: {yes: ~, no: Absent, 007: null}
    pass_when: [yes]
"""


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_json_and_yaml_load_with_or_without_bom_and_crlf(encode, suffix):
    tone = {"type": "noul", "instructions": "Is it polite?", "pass_when": "no", "decisive_at": 0.9}
    choice = {"type": "choice", "instructions": "Was it found?", "criteria": {"yes": None, "no": "Absent", "007": None}}
    questions = {
        "tone": tone | {"criteria": {"true": "Polite", "false": "Rude"}},
        "404": choice | {"pass_when": ["yes"]},
    }
    expected = {"compact": False, "questions": questions}
    path = Path(f"params.{suffix}")
    path.write_bytes(encode(YAML if suffix == "yaml" else json.dumps(expected, indent="\t")))
    assert load_rubric(path).dump_params() == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.json", b'{"questions": {\n\t"a": {},\n\t"a": {}}}', "line 3, column 2: duplicate key 'a', first on line 2"),
        ("p.yaml", b"questions:\n  a: {}\n  a: {}\n", "line 3, column 3: duplicate key 'a', first on line 2"),
        ("p.json", b'{\n"questions": {,}}', "line 2, column 15: not valid JSON"),
        ("p.yaml", b"questions:\n  a: b: c\n", "line 2, column 7"),
        ("p.yaml", b"", "the top level must be an object"),
        ("p.json", "{}".encode("utf-16"), "is not UTF-8"),
        ("p.json", b" " * 2_000_000, "exceeds the 1 MB limit"),
    ],
    ids=range(7),
)
def test_malformed_file_is_rejected_with_the_error_position(cli, name, content, message):
    Path(name).write_bytes(content)
    result = cli("check", name)
    assert result.status == 2
    assert message in result.err


def load_yaml(text):
    Path("p.yaml").write_text(text)
    return load_rubric(Path("p.yaml"))


@pytest.mark.parametrize(("first", "level"), [("[x]", "[{}]"), ("[]", "[{}]"), ("{k: x}", "{{<<: [{}]}}")])
def test_exponential_alias_expansion_is_rejected(first, level):
    levels = [f"a{n + 1}: &a{n + 1} " + level.format(", ".join([f"*a{n}"] * 9)) for n in range(12)]
    with pytest.raises(InputError, match=r"p.yaml: line \d+, column \d+: the aliases .* more than 1 MB"):
        load_yaml("\n".join([f"a0: &a0 {first}", *levels]))


def test_recursive_alias_is_rejected():
    with pytest.raises(InputError, match=r"line 1, .* alias of itself"):
        load_yaml("questions: &a {q: {type: noul, instructions: *a}}")


def test_anchors_and_merge_keys_are_resolved():
    merged = "".join(f"  q{n}: {{<<: *strict, instructions: Is it {n}}}\n" for n in range(300))
    rubric = load_yaml(
        "questions:\n  a: &base {type: noul, instructions: &text Is it, pass_when: no, decisive_at: 0.7}\n"
        "  b: &strict {<<: *base, decisive_at: 0.9, criteria: {true: *text}}\n" + merged
    )
    last = rubric.questions["q299"]
    assert last.instructions == "Is it 299"
    assert last.pass_when == "no"
    assert last.decisive_at == 0.9
    assert last.criteria.true == "Is it"
