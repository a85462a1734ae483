"""Register this package's evaluators with Kitaru."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from kitaru.api_models.v1.evaluator import (
    EvaluatorCreateRequest,
    EvaluatorListParams,
    EvaluatorResponse,
    EvaluatorUpdateRequest,
    EvaluatorVersionCreateRequest,
)
from kitaru.api_models.v1.plugin import PackagePluginSource
from kitaru.client import KitaruAPIClient
from kitaru.client.exceptions import APIError

from kitaru_jev import __version__
from kitaru_jev.errors import InputError
from kitaru_jev.storage.server.client import build_equals_filter

PROVIDER = "typesafe"
REQUIREMENT = f"kitaru-jev=={__version__}"


class Registration(NamedTuple):
    name: str
    version: int
    created: bool


def load_connection_schema() -> dict[str, Any]:
    packaged = files("kitaru_jev") / "connection-schema.json"
    # The build copies the file into the wheel; an editable install reads the one at the root of the checkout.
    source = packaged if packaged.is_file() else Path(__file__).parents[3] / "connection-schema.json"
    return dict(json.loads(source.read_text()))


def is_this_release(requirement: str) -> bool:
    return requirement.replace(" ", "").replace("_", "-").lower() == REQUIREMENT


async def register_evaluator(client: KitaruAPIClient, name: str, entrypoint: str) -> Registration:
    """Make this release the evaluator's latest version, unless it is already."""
    evaluator = await _find_evaluator(client, name) or await _create_evaluator(client, name)
    if evaluator.connection_schema is None:
        update = EvaluatorUpdateRequest(connection_schema=load_connection_schema())
        await client.evaluators.update(evaluator.id, update)
    if evaluator.latest_version in await _list_release_versions(client, evaluator, entrypoint):
        return Registration(name, evaluator.latest_version, False)
    source = PackagePluginSource(requirement=REQUIREMENT, entrypoint=entrypoint)
    request = EvaluatorVersionCreateRequest(source=source, display_version=__version__)
    # Concurrent registrations send the same idempotency key, and so receive the same version.
    key = f"{evaluator.id} {evaluator.latest_version} {entrypoint} {__version__}"
    created = await client.evaluators.create_version(evaluator.id, request, idempotency_key=key)
    return Registration(name, created.version, True)


async def resolve_evaluator(client: KitaruAPIClient, name: str, entrypoint: str) -> Registration:
    """Return the version that is this release. A new `name` is registered; an existing latest version is kept."""
    evaluator = await _find_evaluator(client, name)
    if evaluator is None or not evaluator.latest_version:
        return await register_evaluator(client, name, entrypoint)
    if versions := await _list_release_versions(client, evaluator, entrypoint):
        return Registration(name, max(versions), False)
    option = " --findings" if entrypoint.endswith("findings") else ""
    raise InputError(
        f"No version of {name} is {entrypoint} of {REQUIREMENT}. Run `kitaru-jev register --name {name}{option}`."
    )


async def _create_evaluator(client: KitaruAPIClient, name: str) -> EvaluatorResponse:
    request = EvaluatorCreateRequest(name=name, provider=PROVIDER, connection_schema=load_connection_schema())
    try:
        return await client.evaluators.create(request)
    except APIError as error:
        if error.status_code == 409 and (existing := await _find_evaluator(client, name)):
            return existing
        raise


async def _find_evaluator(client: KitaruAPIClient, name: str) -> EvaluatorResponse | None:
    page = await client.evaluators.list(EvaluatorListParams(filter=build_equals_filter("name", name)))
    evaluator = next(iter(page.items), None)
    if evaluator and evaluator.provider != PROVIDER:
        raise InputError(f"The evaluator {name} exists and its provider is not {PROVIDER}. Choose another name.")
    return evaluator


async def _list_release_versions(client: KitaruAPIClient, evaluator: EvaluatorResponse, entrypoint: str) -> list[int]:
    return [
        version.version
        async for version in client.evaluators.iter_versions(evaluator.id)
        if isinstance(version.source, PackagePluginSource)
        and is_this_release(version.source.requirement)
        and version.source.entrypoint == entrypoint
    ]
