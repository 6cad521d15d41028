"""Who gets in, and what a tenant sees."""

import hashlib
import re
import signal
import ssl

import pytest
import trustme

from scheduler import errors
from scheduler._listening import Address
from tests.support.cloud import SCHEDULER, Process, write_config
from tests.support.documents import example
from tests.support.http import ML, OPERATOR, Api, failure
from tests.support.shapes import ask


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example"},
        {"Authorization": "Bearer meant-for-a-guarded-one"},
        {"Host": "127.0.0.1.rebound.example"},
    ],
    ids=str,
)
def test_another_site_cannot_use_a_browser(api, cloud, headers):
    body = {"request": ask()}
    for response in (
        api.post("/v1/select_destinations", json=body, headers=headers),
        api.get("/v1/list_hosts", headers=headers),
        api.get("/metrics", headers=headers),
    ):
        assert failure(response) == (403, "Forbidden")
    assert not cloud.list_claims()


def test_a_form_cannot_post(api):
    response = api.post("/v1/status", content="{}", headers={"Content-Type": "text/plain"})
    assert failure(response) == (415, "UnsupportedMediaType")
    assert "access-control-allow-origin" not in api.options("/v1/status").headers


def test_an_open_address_needs_tokens(cloud, serve):
    with pytest.raises(errors.InvalidConfig, match=r"needs \[api\] tokens_file"):
        serve(cloud, bind="0.0.0.0:0")


def test_tokens_need_tls_off_loopback_and_a_proxy_needs_tokens(
    cloud, serve, tokens_file, monkeypatch
):
    # So that no test listens beyond this machine.
    monkeypatch.setattr(Address, "is_loopback", False)
    with pytest.raises(errors.InvalidConfig, match=r"in the clear: set \[api\] cert_file"):
        serve(cloud, tokens_file=tokens_file)
    api = serve(cloud, tokens_file=tokens_file, behind_tls_proxy="true")
    assert api.call("status", OPERATOR).status_code == 200
    monkeypatch.setattr(Address, "is_loopback", True)
    with pytest.raises(errors.InvalidConfig, match=r"line 3: .*behind_tls_proxy needs tokens_file"):
        serve(cloud, behind_tls_proxy="true")


def test_with_tokens_nothing_is_told_without_one(guarded):
    for token in (None, "not-a-known-token-0123"):
        assert failure(guarded.call("describe_hints", token)) == (401, "Unauthorized")
    assert failure(guarded.get("/metrics")) == (401, "Unauthorized")
    tenant = {"Authorization": f"Bearer {ML}"}
    assert failure(guarded.get("/metrics", headers=tenant)) == (403, "Forbidden")
    assert len(guarded.answer("list_hosts", OPERATOR)["items"]) == 4


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-For", "X-Real-IP", "Via"])
def test_without_tokens_a_proxy_makes_nobody_an_operator(api, header):
    assert failure(api.get("/v1/status", headers={header: "192.0.2.7"})) == (403, "Forbidden")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("list_hosts", {}),
        ("map_fleet", {}),
        ("explain", {"request": ask()}),
        ("update_capabilities", {"report": {"name": "mine"}}),
        ("list_claims", {"host": "secret-0"}),
        ("select_destinations", {"request": ask(force_hosts=["secret-0"])}),
        ("select_destinations", {"request": ask(ignore_hosts=["secret-0"])}),
        ("select_destinations", {"request": ask(project_id="web")}),
        ("select_destinations", {"request": {"query": "resources=VCPU:1&in%5Ftree=secret-0"}}),
        ("select_destinations", {"request": ask(specs={"capabilities:host": "<in> sec"})}),
        ("select_destinations", {"request": {"instances": [ask(specs={"in_tree": "secret-0"})]}}),
        ("select_destinations", {"request": ask(hints={"query": '["=", "$\\u0068ost", "x"]'})}),
        ("claim_alternate", {"instance_uuid": "vm", "host": "secret-0"}),
    ],
)
def test_a_tenant_cannot_ask_about_hosts(guarded, name, arguments):
    assert failure(guarded.call(name, ML, **arguments)) == (403, "Forbidden")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- sesame-0123456789abc", "must have the key tokens"),
        ("tokens: [{user: a, token: sesame}]", "16 or more"),
        ("tokens: [{user: a, token:sesame-0123456789abc}]", "a colon and a space"),
        ("tokens: [{user: a, token: *sesame-0123456789abc}]", "line 1: is not YAML"),
        ("tokens:\n- {user: a, roles: , token: sesame-0123456789abc}", "line 2: .*roles is blank"),
        ("tokens:\n- {user: a, project: , token: sesame-0123456789abc}", "project is blank"),
        ("tokens: [{user: a}]", "either token or sha256"),
        ("tokens: [{token: sesame-0123456789abc}]", "user"),
        ("tokens: [{user: a, token: sesame-0123456789abc", "tokens_file"),
        ("tokens: [&a {user: a, token: sesame-0123456789abc}, *a]", "the same token"),
    ],
)
def test_a_bad_tokens_file_is_explained_and_not_quoted(cloud, serve, tokens_file, text, cause):
    tokens_file.write_text(text)
    with pytest.raises(errors.InvalidConfig, match=cause) as raised:
        serve(cloud, tokens_file=tokens_file)
    assert "sesame" not in str(raised.value)


def test_https(cloud, serve, tmp_path):
    authority, trusting, pem = trustme.CA(), ssl.create_default_context(), tmp_path / "api.pem"
    authority.configure_trust(trusting)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    api = serve(cloud, verify=trusting, cert_file=pem)
    assert (api.base_url.scheme, api.call("status").status_code) == ("https", 200)


def test_the_command_reads_its_tokens_again_on_a_signal(tmp_path, tokens_file):
    conf = write_config(tmp_path / "api.conf", api={"tokens_file": tokens_file})
    command = [*SCHEDULER, "api", "--bind=127.0.0.1:0", f"--config-file={conf}"]
    with Process(command, tmp_path / "log") as server:
        try:
            url = re.search(r"Serving (\S+)", server.wait_for("Serving").log)[1]
            with Api(base_url=url, trust_env=False) as api:
                assert api.answer("list_claims", ML)["items"] == []
                digest = hashlib.sha256(b"another").hexdigest()
                tokens_file.write_text(f"tokens: [{{user: a, project: p, sha256: {digest}}}]")
                server.send_signal(signal.SIGHUP)
                server.wait_for("Reloaded")
                assert api.call("list_claims", ML).status_code == 401
                assert api.call("list_claims", "another").status_code == 200
                write_config(conf, api={"tokens_fle": tokens_file})
                server.send_signal(signal.SIGHUP)
                server.wait_for(f"Keeping the old configuration: {conf}: line 2")
                assert api.call("list_claims").status_code == 401
        finally:
            server.terminate()
    assert server.returncode == 0
    assert ML not in server.log


def test_the_tokens_file_of_the_docs(cloud, serve, tokens_file):
    text = example("docs/http.md", "Who may call", "yaml").replace("TOKEN", OPERATOR)
    tokens_file.write_text(text.replace("DIGEST", hashlib.sha256(ML.encode()).hexdigest()))
    api = serve(cloud, tokens_file=tokens_file)
    assert [api.call("list_hosts", token).status_code for token in (OPERATOR, ML)] == [200, 403]
