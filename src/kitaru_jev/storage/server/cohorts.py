"""Save sessions as a Kitaru cohort, which an experiment run can replay."""

import re
import uuid
from collections.abc import Sequence

from kitaru.api_models.v1.cohort import CohortCreateRequest, CohortListParams
from kitaru.api_models.v1.cohort_version import CohortVersionCreateRequest, CohortVersionResponse
from kitaru.api_models.v1.session import SessionListParams

from kitaru_jev.errors import InputError
from kitaru_jev.storage.server.client import PAGE_SIZE, KitaruServer, build_equals_filter

_OWNER_METADATA = {"saved_by": "kitaru-jev"}


async def save_cohort(
    server: KitaruServer, name: str, ids: Sequence[uuid.UUID], description: str
) -> CohortVersionResponse:
    """Return the cohort's latest version, after adding one if it does not contain exactly `ids`."""
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_-]{0,253}[A-Za-z0-9])?", name):
        raise InputError(f"{name!r} is not a valid cohort name. Use letters and digits, with '-' or '_' between them.")
    cohorts, agent_ids = server.client.cohorts, await server.group_by_agent(ids)
    if len(agent_ids) > 1:
        raise InputError(f"The sessions belong to {len(agent_ids)} agents, but a cohort has one. Add --agent NAME.")
    [agent_id] = agent_ids
    existing = [cohort async for cohort in cohorts.iter(CohortListParams(filter=build_equals_filter("name", name)))]
    # Experiments refer to a cohort by name, so a cohort that was created elsewhere must not be modified.
    if any(each.agent_id != agent_id or not _OWNER_METADATA.items() <= each.metadata.items() for each in existing):
        raise InputError(f"Cohort {name!r} exists, and kitaru-jev did not save it for this agent. Use another name.")
    request = CohortCreateRequest(name=name, description=description, agent_id=agent_id, metadata={**_OWNER_METADATA})
    cohort = existing[0] if existing else await cohorts.create(request)
    versions = [version async for version in cohorts.iter_versions(cohort.id)]
    latest, member_ids = max(versions, key=lambda version: version.version, default=None), set()
    if latest:
        params = SessionListParams(filter=build_equals_filter("cohort_version_id", latest.id), size=PAGE_SIZE)
        member_ids = {session.id async for session in server.client.sessions.iter(params)}
        if member_ids == set(ids) and latest.version == cohort.latest_version:  # a newer one may have been deleted
            return latest
    version_request = CohortVersionCreateRequest(
        baseline_id=latest.id if latest else None,
        add_session_ids=[session_id for session_id in ids if session_id not in member_ids],
        remove_session_ids=sorted(member_ids.difference(ids)),
    )
    return await cohorts.create_version(cohort.id, version_request)
