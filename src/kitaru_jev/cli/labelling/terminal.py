"""Label a queue of sessions in the terminal: one key per answer, and each label saved at once."""

import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
lazy import termios
lazy import tty

from kitaru_jev.cli.labelling.queue import SessionQueue
from kitaru_jev.cli.output import print_warning
from kitaru_jev.errors import InputError, TooLargeError
from kitaru_jev.labels.csv_file import Edit
from kitaru_jev.labels.model import LabelKey
from kitaru_jev.labels.parsing import MISSING, NOT_APPLICABLE, UNCERTAIN, Label, get_answer_labels
from kitaru_jev.labels.store import LabelStore
from kitaru_jev.params.questions import Question
from kitaru_jev.params.validation import format_content
from kitaru_jev.render.terminal.output import create_console, print_blocks, wrap_text
from kitaru_jev.render.terminal.transcript import print_entries, print_fitted
from kitaru_jev.render.views.blocks import Heading
from kitaru_jev.render.views.transcript import Entry, build_entries, format_outline
from kitaru_jev.storage.sessions.digest import compute_public_digest
from kitaru_jev.storage.sessions.readers import UnreadableSession
from kitaru_jev.text import is_blank, to_single_line
from kitaru_jev.verdicts.rubric import Rubric

_MIN_TRANSCRIPT_LINES = 10
type _Action = Literal["skip", "undo", "unfold"]
# The last two keys are Backspace. A choice's labels may take every letter that is not here.
_FIXED_KEYS: dict[str, Label | _Action] = {
    **{"u": UNCERTAIN, "m": MISSING, "a": NOT_APPLICABLE},
    **{"s": "skip", "+": "unfold", "<": "undo", "\x7f": "undo", "\b": "undo"},
}
_ANSWER_KEYS = {"noul": "yn", "score": "0123456789", "choice": "123456789bcdefghijklnoprtvwxyz"}


class _Screen(NamedTuple):
    """A session or one of its findings, with the ids of its questions."""

    finding: str
    entries: Sequence[Entry]
    question_names: Sequence[str]
    digest: str | None
    empty_fields: Sequence[str] = ()


class _Position(NamedTuple):
    """The index of a session in the queue, and of a prompt among those of that session."""

    session_index: int = 0
    prompt_index: int = 0


@dataclass
class _UndoEntry:
    """What was saved between one key press and the next prompt."""

    position: _Position
    keys: list[LabelKey] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)


@dataclass
class LabellingLoop:
    """Prompts for the questions `names`. With `conflicts` it prompts only for their keys, and prints their lines."""

    store: LabelStore
    queue: SessionQueue
    rubric: Rubric
    names: Sequence[str]
    fold: bool
    conflicts: Mapping[LabelKey, Sequence[str]] | None = None
    saved_count: int = 0
    _undo_stack: list[_UndoEntry] = field(default_factory=list)
    _visible_screen: tuple[int, str] | None = None
    _is_folded: bool = False

    def run(self) -> None:
        """Raise EOFError if the user quits."""
        start: _Position | None = _Position()
        while start:
            start = self._prompt_from(start)

    def _prompt_from(self, start: _Position) -> _Position | None:
        """Return the position to resume from after an undo, or None at the end of the queue."""
        for position, screen, key in self._iter_unlabelled(start):
            if self.store.is_ruled_out(key):
                self._save_label(key, NOT_APPLICABLE, screen)
                continue
            self._flush_drawn()
            response = self._read_response(position, screen, key)
            if response == "undo":
                return self._undo_last() or position
            self._undo_stack.append(_UndoEntry(position))
            if isinstance(response, Label):
                self._save_label(key, response, screen)
        self._flush_drawn()
        return None

    def _iter_unlabelled(self, start: _Position) -> Iterator[tuple[_Position, _Screen, LabelKey]]:
        for session_index in range(start.session_index, len(self.queue.ids)):
            session_id = self.queue.ids[session_index]
            # A labelled session need not be read, unless it has findings: only reading lists those.
            keys = [LabelKey(str(session_id), "", name) for name in self.names]
            if self.rubric.label_unit.is_one_per_session and all(map(self.store.has_label, keys)):
                for key in keys:
                    self.store.record_drawn(key)
                continue
            screens = self._build_screens(session_id)
            prompts = ((screen, name) for screen in screens for name in self.names if name in screen.question_names)
            for prompt_index, (screen, name) in enumerate(prompts):
                key, position = LabelKey(str(session_id), screen.finding, name), _Position(session_index, prompt_index)
                if self.store.has_label(key):
                    self.store.record_drawn(key)
                elif position >= start and (self.conflicts is None or key.casefold() in self.conflicts):
                    yield position, screen, key

    def _build_screens(self, session_id: uuid.UUID) -> list[_Screen]:
        """Lay out the state that jev gets. For a session that cannot be shown, warn and return no screen."""
        if isinstance(session := self.queue.read_session(session_id), UnreadableSession):
            print_warning(f"{session.source}: {session.reason}")
            return []
        try:
            state = self.rubric.build_state(session)
        except (TooLargeError, InputError) as error:
            print_warning(f"{session.session.id}: {error}")
            return []
        digest = compute_public_digest(session, self.rubric.params.redact)
        if self.rubric.label_unit.is_one_per_session:
            empty_fields = [name for name, value in state.fields.items() if is_blank(value)]
            return [_Screen("", build_entries(state), list(self.rubric.questions), digest, empty_fields)]
        findings = self.rubric.list_findings(state)
        return [
            _Screen(item.id, _build_finding_entries(item.fields), list(item.questions), digest) for item in findings
        ]

    def _read_response(self, position: _Position, screen: _Screen, key: LabelKey) -> Label | _Action:
        prompt = _Prompt(key.question, self.store.questions, (self.conflicts or {}).get(key.casefold(), ()))
        if self._visible_screen != (position.session_index, screen.finding):
            self._print_screen(position.session_index, screen, prompt.count_lines(), self.fold)
        while (response := prompt.read_response(self._is_folded)) == "unfold":
            self._print_screen(position.session_index, screen, prompt.count_lines(), fold=False)
        return response

    def _print_screen(self, session_index: int, screen: _Screen, prompt_height: int, fold: bool) -> None:
        title = f"Session {session_index + 1:,} of {len(self.queue.ids):,}: {self.queue.ids[session_index]}"
        header = [f"Finding {to_single_line(screen.finding)}"] if screen.finding else []
        footer = [f"Empty: {', '.join(screen.empty_fields)}", ""] if screen.empty_fields else [""]
        print()
        print_blocks([Heading(title), *header])
        if fold:
            # The title and the cursor take one line each.
            height = shutil.get_terminal_size().lines - prompt_height - len(header) - len(footer) - 2
            self._is_folded = print_fitted(screen.entries, max(height, _MIN_TRANSCRIPT_LINES))
        else:
            self._is_folded = False
            print_entries(screen.entries)
        print_blocks(footer)
        self._visible_screen = session_index, screen.finding

    def _save_label(self, key: LabelKey, label: Label, screen: _Screen) -> None:
        text, edit = self.store.save(key, label, screen.digest)
        self.saved_count += 1
        if self._undo_stack:
            self._undo_stack[-1].keys.append(key)
            self._undo_stack[-1].edits.append(edit)
        print_blocks([f"{key.question}: {text}"])

    def _flush_drawn(self) -> None:
        edits = self.store.flush_drawn()
        if self._undo_stack:
            self._undo_stack[-1].edits += edits

    def _undo_last(self) -> _Position | None:
        if not self._undo_stack:
            print_blocks(["There is nothing to undo."])
            return None
        entry = self._undo_stack.pop()
        try:
            self.store.undo(entry.keys, entry.edits)
        except InputError as error:
            self._undo_stack.clear()
            print_blocks([str(error)])
            return None
        self.saved_count -= len(entry.keys)
        print_blocks(["Undone."])
        return entry.position


class _Prompt:
    def __init__(self, name: str, questions: Mapping[str, Question], notes: Sequence[str] = ()) -> None:
        self._name, self._question, self._notes = name, questions[name], list(notes)
        if condition := self._question.applies_when:
            self._notes.append(f"It applies only if: {format_content(questions[condition].instructions)}")
        answers, keys = list(self._question.get_answer_verdicts()), list(_ANSWER_KEYS[self._question.type])
        self._reads_line = len(answers) > len(keys)
        if self._reads_line:
            keys = [str(number) for number in range(1, len(answers) + 1)]
        self._answers_by_key = dict(zip(keys, answers, strict=False))

    def count_lines(self) -> int:
        return 1 + len(wrap_text("\n".join(self._format_lines(can_unfold=True)), create_console().width))

    def read_response(self, can_unfold: bool) -> Label | _Action:
        """Print the prompt and wait for a valid key. Raise EOFError if the user quits."""
        print_blocks([Heading(self._name), *self._format_lines(can_unfold)])
        labels = get_answer_labels(self._question)
        responses = {key: labels[answer] for key, answer in self._answers_by_key.items()} | _FIXED_KEYS
        while (key := _read_key(self._reads_line).lower()) not in responses:
            if key == "q":
                raise EOFError
            if key.strip():
                print_blocks(["Press one of the keys in brackets."])
        return responses[key]

    def _format_lines(self, can_unfold: bool) -> list[str]:
        descriptions = self._question.get_criteria_descriptions()
        options = (
            to_single_line(f"[{key}] {answer}: {format_content(descriptions[answer])}").rstrip(":")
            for key, answer in self._answers_by_key.items()
        )
        return [
            *self._notes,
            format_content(self._question.instructions),
            *options,
            "[u] uncertain  [m] evidence missing  [a] not applicable",
            f"[s] skip  [<] undo  {'[+] unfold  ' if can_unfold else ''}[q] quit",
        ]


def _build_finding_entries(fields: Mapping[str, object]) -> list[Entry]:
    return [
        Entry("answer" if name == "finding" else "other", name, "\n".join(format_outline(value)))
        for name, value in fields.items()
        if name != "peers" or value
    ]


def _read_key(reads_line: bool) -> str:
    if reads_line or sys.platform == "win32":
        return (sys.stdin.readline() or "q").strip()
    if not sys.stdin.isatty():
        return sys.stdin.read(1) or "q"
    # click.getchar is avoided: once click is installed, httpx imports its command line in every Kitaru task.
    settings = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        # An arrow key sends several bytes. They are read together, so that none is taken for an answer.
        return os.read(sys.stdin.fileno(), 32).decode(errors="replace").replace("\x04", "q") or "q"
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, settings)
