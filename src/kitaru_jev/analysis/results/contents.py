"""Track which content each row was judged on, and refuse to count one session id that has two."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from kitaru_jev.analysis.results.model import Case
from kitaru_jev.analysis.results.population import Population, SessionOrigin
from kitaru_jev.errors import InputError
from kitaru_jev.storage.files.results import Row
from kitaru_jev.storage.sessions.digest import is_same_content
from kitaru_jev.storage.sessions.metadata import format_session_id


class Content(NamedTuple):
    """What a row records of its session. Only a file run's row without a digest has a `fingerprint`."""

    origin: SessionOrigin | None = None
    digest: str | None = None
    fingerprint: str | None = None


_UNKNOWN_CONTENT = Content()


class ContentIndex:
    """Fills `population.origins`. A row that a filter excludes may have other content, so checks come later."""

    def __init__(self, population: Population, pair_by: str | None, by: str | None) -> None:
        self.population, self._pair_by, self._by = population, pair_by, by
        self._previous_key: object = None
        self._latest: dict[str, Content] = {}
        self._ambiguous_ids: set[str] = set()
        self._counted_digests: dict[str, str] = {}
        self._counted_requests: dict[Hashable, tuple[str, object]] = {}

    def add_row(self, session_id: str, row: Row) -> Content:
        if row.evaluator_name:
            self.population.has_unread_answers = True
        if row.session is None and row.fingerprint is None:
            return _UNKNOWN_CONTENT
        # A session's rows are usually adjacent, and share one metadata object.
        if (key := (session_id, row.fingerprint, row.session)) == self._previous_key:
            return self._latest[session_id]
        self._previous_key = key
        origin = SessionOrigin.from_metadata(row.session, self._pair_by, self._by) if row.session else None
        if origin:
            self.population.origins[session_id] = origin
        digest = origin.digest if origin else None
        # In a server run, the fingerprint is a task id.
        content = Content(origin, digest, None if digest or row.evaluator_name else row.fingerprint)
        if self._latest.get(session_id, content)[1:] != content[1:]:
            self._ambiguous_ids.add(session_id)
        self._latest[session_id] = content
        return content

    def check_rows(self, rows: Iterable[tuple[Case, Content, Hashable]]) -> None:
        """Raise InputError if `rows`, with those of earlier calls, have two contents under one id.

        The third item of each row identifies its question, params, model and release.
        """
        for case, content, judge_key in rows if self._ambiguous_ids else ():
            if case.session_id not in self._ambiguous_ids:
                continue
            if content.origin:
                self.population.origins[case.session_id] = content.origin
            if self._has_other_digest(case, content) or self._has_other_request(case, content, judge_key):
                name = format_session_id(case.session_id, content.origin.external_id if content.origin else None)
                raise InputError(
                    f"Session {name} has rows for two different contents, and only one could count. "
                    "If they are two sessions, give them unique ids and run again. If they are two releases of one "
                    "session, report on one results file, or pass both to `kitaru-jev compare`."
                )

    def _has_other_digest(self, case: Case, content: Content) -> bool:
        if content.digest is None:
            return False
        counted = self._counted_digests.get(case.session_id, content.digest)
        self._counted_digests[case.session_id] = max(counted, content.digest, key=len)
        return not is_same_content(counted, content.digest)

    def _has_other_request(self, case: Case, content: Content, judge_key: Hashable) -> bool:
        """A fingerprint also covers the API's host, so it proves other content only with another answer or size."""
        if content.fingerprint is None:
            return False
        request = content.fingerprint, (case.details.input_tokens, case.score, case.value)
        counted = self._counted_requests.setdefault((case.session_id, judge_key), request)
        return counted[0] != request[0] and counted[1] != request[1]
