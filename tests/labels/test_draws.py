from pathlib import Path

from kitaru_jev.labels.draws import Draw, load_draws, save_draw
from kitaru_jev.labels.splits import get_sampling_key

LABELS_PATH, DRAWS_PATH = Path("labels.csv"), Path("labels.draws.jsonl")
FIRST, SECOND = Draw.from_session_ids(["a", "b"]), Draw.from_session_ids(["a", "b", "c"])


def test_draw_depends_only_on_its_population():
    assert Draw.from_session_ids(["b", "a", "b"]).id == FIRST.id != SECOND.id
    assert [FIRST.contains_key(get_sampling_key(session_id)) for session_id in "abc"] == [True, True, False]


def test_draw_is_saved_once_and_found_from_a_renamed_labels_file():
    for draw in FIRST, SECOND, FIRST:
        save_draw(LABELS_PATH, draw)
    assert len(DRAWS_PATH.read_text().splitlines()) == 2
    assert load_draws(Path("copy.csv"), {FIRST.id, "week 1"}) == {FIRST.id: FIRST}


def test_truncated_or_edited_record_is_ignored_and_can_be_saved_again():
    save_draw(LABELS_PATH, FIRST)
    line = DRAWS_PATH.read_text()
    DRAWS_PATH.write_text(line.replace(FIRST.id, SECOND.id) + line[:-8])
    assert load_draws(LABELS_PATH, {FIRST.id, SECOND.id}) == {}
    save_draw(LABELS_PATH, FIRST)
    assert load_draws(LABELS_PATH, {FIRST.id, SECOND.id}) == {FIRST.id: FIRST}


def test_draws_file_is_beside_the_target_of_a_symlink():
    Path("shared").mkdir()
    LABELS_PATH.symlink_to("shared/team.csv")
    save_draw(LABELS_PATH, FIRST)
    assert load_draws(LABELS_PATH, {FIRST.id}) == load_draws(Path("shared/team.csv"), {FIRST.id}) == {FIRST.id: FIRST}
