"""`KitaruServer`: its URL, credentials, error translation, and synchronous and asynchronous use."""

import asyncio
import os
import threading

import pytest
import respx
from kitaru.client.credential_store import CredentialStore
from support import make_sessions

from kitaru_jev.errors import InputError, ServerError
from kitaru_jev.storage.server.client import KitaruServer
from kitaru_jev.storage.sessions.selection import Selection

URL, OTHER_URL = "http://127.0.0.1:9", "http://127.0.0.1:10"


@pytest.fixture
def route():
    with respx.mock as router:
        yield router.get(f"{URL}/resource").respond(200, json="content")


def send_sync_request():
    with KitaruServer(URL) as server:
        return server.run(server.client.request("GET", "/resource"))


def send_async_request():
    async def send_request():
        async with KitaruServer(URL) as server:
            return await server.call(server.client.request("GET", "/resource"))

    return asyncio.run(send_request())


def test_url_overrides_the_environment_without_changing_it(route, monkeypatch):
    monkeypatch.setenv("KITARU_API_URL", OTHER_URL)
    monkeypatch.setenv("KITARU_API_KEY", "test-key")
    assert send_sync_request().json() == "content"
    assert route.calls.last.request.headers["Authorization"] == "Bearer test-key"
    assert os.environ["KITARU_API_URL"] == OTHER_URL


def test_stored_credentials_are_looked_up_by_url(route, monkeypatch):
    monkeypatch.setenv("KITARU_API_URL", OTHER_URL)
    CredentialStore().set_api_key(OTHER_URL, "KITKEY_other")
    CredentialStore().set_api_key(URL, "KITKEY_expected")
    send_sync_request()
    assert route.calls.last.request.headers["Authorization"] == "Bearer KITKEY_expected"


def test_missing_url_is_an_input_error():
    with pytest.raises(InputError, match="No Kitaru server is set"), KitaruServer():
        pass


def test_sync_interface_works_inside_a_running_event_loop(route):
    async def call_from_coroutine():
        return send_sync_request()

    assert asyncio.run(call_from_coroutine()).json() == "content"


@pytest.mark.parametrize("send_request", [send_sync_request, send_async_request])
@pytest.mark.parametrize(
    ("status_code", "error_type", "message"), [(404, InputError, "404"), (403, ServerError, "KITARU_API_KEY")]
)
def test_api_errors_are_translated(route, send_request, status_code, error_type, message):
    route.respond(status_code, json={"detail": "Rejected"})
    with pytest.raises(error_type, match=message):
        send_request()


def test_selection_survives_a_server_restart(kitaru):
    ids = kitaru.record_sessions(make_sessions(2))
    kitaru.throwaway.server.kill()
    kitaru.throwaway.server.wait()
    restart = threading.Thread(target=kitaru.throwaway.start_server)
    restart.start()
    try:
        listing = kitaru.run(kitaru.select_sessions(Selection(agent=kitaru.name)))
    finally:
        restart.join()
    assert {session.id for session in listing} == set(ids)
