"""TLS, which must mean the same to oslo.messaging's connections and to those made with kombu."""

import contextlib
import re
import sys

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from oslo_config import cfg

from scheduler import Client, errors
from scheduler._bus.broker import Broker
from scheduler._bus.sender import Notifier
from tests.support.cloud import write_config
from tests.support.documents import example
from tests.support.shapes import ask, host, select


def test_calls_broadcasts_and_events_work_with_a_certificate_for_a_login(
    cloud_on, sqlite_ledger, rabbitmq, relay, tmp_path
):
    def url(*addresses, **options):
        return rabbitmq.url_of(*addresses, virtual_host="tls", login=None, **options)

    options = rabbitmq.tls | {"rabbit_login_method": "EXTERNAL"}
    live = f"127.0.0.1:{rabbitmq.tls_port}"
    # This name for loopback is not in the certificate, and most connections try it first.
    dead = [f"127.1:{relay().port}" for _ in range(9)]
    cloud = cloud_on(sqlite_ledger, url(*dead, live, **options))
    in_a_file = write_config(
        tmp_path / "tls.conf",
        DEFAULT={"transport_url": url(*dead, live)},
        oslo_messaging_rabbit=options,
    )
    program = example("docs/bus.md", "A listener")
    listener = cloud.run(sys.executable, "-c", program, url(live, **options))
    cloud.spawn("worker", f"--config-file={in_a_file}").wait_for("Serving")

    cloud.broadcast(host("h"))
    assert select(cloud.client)["host"] == "h"
    cloud.client.create_lease(ask(), "now", "1h", id="secured")
    listener.wait_for("lease.start secured")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("127.0.0.1", {"ssl_ca_file": "another-ca"}, "CERTIFICATE_VERIFY_FAILED"),
        ("127.0.0.1", {"ssl_ca_file": ""}, "CERTIFICATE_VERIFY_FAILED"),
        ("localhost", {}, "certificate is not valid for 'localhost'"),
        ("127.0.0.1", {"tls_maximum_version": "1.2"}, "PROTOCOL_VERSION"),
    ],
)
def test_a_broker_that_is_not_as_asked_for_is_refused_on_both_paths(
    rabbitmq, run, tmp_path, name, changes, cause
):
    trustme.CA().cert_pem.write_to_path(tmp_path / "another-ca")
    address = f"{name}:{rabbitmq.tls_port}"
    url = rabbitmq.url_of(address, **rabbitmq.tls | changes)
    expected = f"the broker at {address} cannot be used: .*{cause}"
    # A broadcast begins with oslo.messaging, and the demo with kombu.
    with Client(url) as client, pytest.raises(errors.Unavailable, match=expected):
        client.update_capabilities(host("h"))
    assert re.search(expected, run("demo", "--transport-url", url)[2])


@pytest.mark.parametrize("changes", [{}, {"ssl_version": "SSLv23"}])
def test_the_name_is_checked_when_the_systems_authorities_are_trusted(
    rabbitmq, run, monkeypatch, changes
):
    def url(name):
        options = rabbitmq.tls | {"ssl_ca_file": ""} | changes
        return rabbitmq.url_of(f"{name}:{rabbitmq.tls_port}", **options)

    monkeypatch.setenv("SSL_CERT_FILE", str(rabbitmq.tls["ssl_ca_file"]))
    with Client(url("127.0.0.1")) as client:
        client.update_capabilities(host("h"))
    expected = "certificate is not valid for 'localhost'"
    with Client(url("localhost"), timeout=5) as client:
        for call in client.status, lambda: client.update_capabilities(host("h")):
            with pytest.raises(errors.Unavailable, match=expected):
                call()
    assert expected in run("demo", "--transport-url", url("localhost"))[2]
    event = {"id": "e", "type": "lease.start", "at": "2030-01-01T00:00:00+00:00"}
    broker = Broker(cfg.ConfigOpts(), url("localhost"))
    with contextlib.closing(broker), pytest.raises(errors.Unavailable, match=expected):
        Notifier(broker, ["events"]).send(event)


def test_a_tls_option_without_tls_is_refused_unless_that_is_said(tmp_path):
    url = "rabbit://me:hush@127.0.0.1:1/"
    file = write_config(tmp_path / "my.conf", oslo_messaging_rabbit={"ssl_ca_file": "ca.pem"})
    with pytest.raises(errors.InvalidConfig, match=r"line 2: .*ssl_ca_file: has no effect without"):
        Client(url, config_file=file)
    with pytest.raises(errors.InvalidConfig, match=r"^transport_url: .*has no effect without"):
        Client(f"{url}?ssl_cert_file=me.pem")
    Client(f"{url}?ssl=0", config_file=file).close()


def test_the_broker_turns_away_a_client_with_no_certificate(rabbitmq):
    def broadcast(**changes):
        url = rabbitmq.url_of(f"127.0.0.1:{rabbitmq.tls_port}", **rabbitmq.tls | changes)
        with Client(url) as client:
            client.update_capabilities(host("h"))

    broadcast()
    with pytest.raises(errors.Unavailable, match="the broker at"):
        broadcast(ssl_cert_file="", ssl_key_file="")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"ssl_ca_file": "missing"}, "ssl_ca_file: cannot be used: .*No such file"),
        ({"ssl_key_file": "missing"}, "ssl_key_file: cannot be used: .*No such file"),
        ({"ssl_cert_file": "missing"}, "ssl_cert_file: cannot be used: .*No such file"),
        ({"ssl_cert_file": ""}, "ssl_key_file: needs ssl_cert_file"),
        ({"ssl_key_file": "locked"}, "ssl_key_file: cannot be used: the key has a passphrase"),
        ({"ssl_version": "best"}, "Invalid SSL version : best"),
        ({"tls_minimum_version": "9"}, r"Valid values are \[1.2, 1.3\]"),
    ],
)
def test_options_that_cannot_work_are_named_at_the_start(
    rabbitmq, tmp_path, monkeypatch, changes, expected
):
    monkeypatch.chdir(tmp_path)
    key = serialization.load_pem_private_key(rabbitmq.tls["ssl_key_file"].read_bytes(), None)
    lock = serialization.BestAvailableEncryption(b"hush")
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock)
    (tmp_path / "locked").write_bytes(pem)
    with pytest.raises(errors.InvalidConfig, match=expected):
        Client(rabbitmq.url_of(**rabbitmq.tls | changes))
