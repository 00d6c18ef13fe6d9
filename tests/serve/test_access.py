import ssl

import grpc
import httpx
import openai
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from guard.core.config import ServeSettings
from guard.core.errors import GuardError
from guard.serve.sidecar import Sidecar
from guard.v1 import guard_pb2 as pb
from tests.serve.calls import CHAT, HELLO, chat_body, rpc_error


@pytest.fixture(scope="module")
def keyed(hosting, tmp_path_factory):
    file = tmp_path_factory.mktemp("keys") / "keys"
    file.write_text("# the two teams\nfirst-key\r\n\nsecond-key\n")
    with hosting(api_key="own-key", api_key_file=file, metrics="127.0.0.1:0") as doors:
        yield doors


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    server = authority.issue_cert("127.0.0.1")
    server.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    server.private_key_pem.write_to_path(folder / "key.pem")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    return authority, folder, {"tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem"}


def doors_that_answer(doors, authority, identity=None):
    context, own = ssl.create_default_context(), []
    authority.configure_trust(context)
    if identity:
        identity.configure_cert(context)
        own = [identity.private_key_pem.bytes(), identity.cert_chain_pems[0].bytes()]
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *own)
    calls = {
        "http": lambda: httpx.get(f"{doors.http}/v1/models", verify=context).raise_for_status(),
        "grpc": doors.client(credentials=credentials).describe,
        "plain http": lambda: httpx.get(f"{doors.http.replace('https', 'http')}/v1/models"),
        "plain grpc": doors.client().describe,
    }
    answering = set()
    for name, call in calls.items():
        try:
            call()
            answering.add(name)
        except (httpx.TransportError, grpc.RpcError):
            pass
    return answering


@pytest.mark.parametrize("key", ["own-key", "first-key", "second-key"])
def test_each_key_opens_both_doors(keyed, key):
    assert keyed.openai(api_key=key).chat.completions.create(**chat_body()).guard
    assert keyed.client(api_key=key).inspect(HELLO).action == "allow"


@pytest.mark.parametrize(
    "authorization",
    [
        None,
        "Bearer",
        "Bearer first",
        "Bearer first-key2",
        "Basic first-key",
        "Bearer # the two teams",
    ],
)
def test_every_method_wants_a_key(keyed, authorization):
    headers = {"authorization": authorization} if authorization else {}
    for method, path in [("POST", CHAT), ("POST", "/v1/inspect"), ("GET", "/v1/models")]:
        assert keyed.web.request(method, path, headers=headers).status_code == 401
    for method in pb.DESCRIPTOR.services_by_name["GuardService"].methods:
        call = keyed.channel.unary_stream(f"/guard.v1.GuardService/{method.name}")
        assert call(b"", metadata=[*headers.items()]).code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_wrong_key_is_openais_authentication_error(keyed):
    with pytest.raises(openai.AuthenticationError):
        keyed.openai(api_key="wrong").models.list()
    assert (
        keyed.web.get("/v1/models", headers={b"authorization": b"Bearer \xff"}).status_code == 401
    )


def test_health_and_metrics_need_no_key(keyed):
    for base in (keyed.http, keyed.metrics):
        for path in ("/healthz", "/readyz", "/metrics"):
            assert keyed.web.get(base + path).status_code == 200
    assert health_pb2_grpc.HealthStub(keyed.channel).Check(health_pb2.HealthCheckRequest()).status


def test_the_metrics_listener_has_no_api(keyed):
    headers = {"authorization": "Bearer own-key"}
    assert (
        keyed.web.post(keyed.metrics + CHAT, json=chat_body(), headers=headers).status_code == 404
    )


def test_a_reload_rotates_keys_and_an_empty_file_does_not_open_the_door(start, tmp_path):
    file = tmp_path / "keys"
    file.write_text("old\n")
    doors = start(api_key_file=file, signals="probe")
    for content in ("new\n", ""):
        file.write_text(content)
        doors.reload()
        assert doors.client(api_key="new").describe()
        error = rpc_error(doors.client(api_key="old").describe)
        assert error.code() == grpc.StatusCode.UNAUTHENTICATED


# Making a Sidecar binds nothing, so these never listen beyond loopback.
@pytest.mark.parametrize("door", ["http", "grpc"])
@pytest.mark.parametrize("address", ["0.0.0.0:9", ":9", "[::]:9"])
def test_an_open_address_needs_a_key_or_the_flag(door, address):
    with pytest.raises(GuardError, match=f"--{door} .* no API key"):
        Sidecar(ServeSettings(**{door: address}))
    assert Sidecar(ServeSettings(**{door: address}, api_key="key"))
    assert Sidecar(ServeSettings(**{door: address}, allow_unauthenticated=True))


def test_loopback_and_the_metrics_listener_need_no_key():
    assert Sidecar(ServeSettings(http="localhost:9", grpc="[::1]:9", metrics="0.0.0.0:9"))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"http": "8080"}, "HOST:PORT"),
        ({"grpc": "127.0.0.1:99999"}, "HOST:PORT"),
        ({"api_key": " "}, "printable ASCII"),
        ({"api_key_file": "missing.txt"}, "can't read the API keys"),
        ({"tls_client_ca": __file__}, "needs both"),
        ({"tls_cert": __file__, "tls_key": __file__}, "in PEM"),
    ],
)
def test_bad_access_settings_are_explained(settings, complaint):
    with pytest.raises(GuardError, match=complaint):
        Sidecar(ServeSettings(**settings))


def test_tls_covers_both_doors(start, certificates):
    authority, _, tls = certificates
    assert doors_that_answer(start(**tls, signals="probe"), authority) == {"http", "grpc"}


def test_mutual_tls_admits_only_its_authoritys_clients(start, certificates):
    authority, folder, tls = certificates
    doors = start(**tls, tls_client_ca=folder / "ca.pem", metrics="127.0.0.1:0", signals="probe")
    assert doors_that_answer(doors, authority, authority.issue_cert("app")) == {"http", "grpc"}
    assert doors_that_answer(doors, authority, trustme.CA().issue_cert("app")) == set()
    assert doors_that_answer(doors, authority) == set()
    assert httpx.get(f"{doors.metrics}/readyz").status_code == 200
