"""A slip in the configuration stops the program, with its place. A shared file still works."""

import os
import subprocess
from pathlib import Path

import pytest
from keystoneauth1 import loading
from oslo_log import _options as log_options
from oslo_messaging import opts as messaging_options

from scheduler import Client, _config, errors
from tests.support.cloud import SCHEDULER

DB = "postgresql://me:hush@127.0.0.1:1/x"
BUS = "rabbit://me:hush@127.0.0.1:1/"
RABBIT = "[oslo_messaging_rabbit]"
#: What deployment tools write for Nova and its neighbours, but for the broker and the database.
SHARED = f"""\
[DEFAULT]
host = compute-1
my_ip = 127.0.0.1
state_path = /var/lib/nova
report_interval = 10
cpu_allocation_ratio = 4.0
reserved_host_memory_mb = 4096
ssl_only = true
cert = /etc/nova/vnc.pem
rabbit_ha_queues = true
[api]
auth_strategy = keystone
vendordata_dynamic_ssl_certfile = /etc/nova/vendor.pem
[api_database]
connection = {DB}
[database]
slave_connection = {DB}
connection_recycle_time = 10
connection_debug = 0
[scheduler]
max_attempts = 10
workers = 5
discover_hosts_in_cells_interval = -1
[filter_scheduler]
enabled_filters = ComputeFilter,
  ImagePropertiesFilter
[agent]
root_helper = sudo neutron-rootwrap /etc/neutron/rootwrap.conf
[pci]
alias = {{"name": "a"}}
alias = {{"name": "b"}}
[placement]
certfile = /etc/nova/client.pem
cafile =
password = hush$#
[nova]
keyfile = /etc/neutron/client.key
[ssl]
cert_file = /etc/neutron/api.pem
[vault]
token_file = /etc/nova/vault
[oslo_policy]
policy_dirs = policy.d
[oslo_messaging_notifications]
transport_url = {BUS}
{RABBIT}
heartbeat_in_pthread = false
rabbit_use_ssl = false
ssl_ca_file =
[profiler]
connection_string = {DB}
"""
SLIPS = [
    (f"[database]\nconection = {DB}", "did you mean [database] connection?"),
    (f"[database]\nConnection = {DB}", "did you mean [database] connection?"),
    (f"[database]\nurl = {DB}", "did you mean [database] connection?"),
    (f"[database]\n{DB}", "did you mean [database] connection?"),
    (f"[database]\nsql_connection = {DB}", "did you mean [database] connection?"),
    (f"[database]\nconnection_url = {DB}", "did you mean [database] connection?"),
    (f"[scheduler_database]\nconnection = {DB}", "belongs in [database]"),
    ("[database]\nconnection = sqlite://", "names no file"),
    ("[database]\nconnection = sqlite:///:memory:", "names no file"),
    ("[db]\nconn = ledger", "did you mean [database] connection?"),
    ("[postgres]\nhost = db1", "did you mean [database] connection?"),
    ("[rabbitmq]\nhost = mq1", "did you mean [DEFAULT] transport_url?"),
    ("[auth]\nfile = tokens.yaml", "did you mean [api] tokens_file?"),
    ("[http]\ntokens = tokens.yaml", "did you mean [api] tokens_file?"),
    ("[api]\napi_key = hush", "did you mean [api] "),
    ("[DEFAULT]\npolicy_file = rules.yaml", "[oslo_policy]"),
    ("[DEFAULT]\nconfig_dir = more", "is not read"),
    (f"[DEFAULT]\nsql_connection = {DB}", "did you mean [database] connection?"),
    (f"[db]\nconnection = {DB}", "[db] connection: belongs in [database]"),
    (f"[DEFAULT]\nconnection = {DB}", "belongs in [database]"),
    (f"[ database ]\nconnection = {DB}", "belongs in [database]"),
    (f"[db]\nconection = {DB}", "did you mean [database] connection?"),
    ("[database]\nconnection =", "[database] connection: is blank"),
    (f"[database]\nconnection {DB}", "needs an = after its name"),
    ("[database]\nconnection = sqlite:///a # b", "a comment needs a line of its own"),
    ("[database]\nconnection = sqlite:///a ; b", "a comment needs a line of its own"),
    ("[database]\nconnection = sqlite:///a\n  b = 1", "a line below is indented"),
    ("[database]\nconnection = sqlite:///a\n [agent]", "a line below is indented"),
    (f"[DEFAULT]\nlog_dir = x\n  transport_url = {BUS}", "a line below is indented"),
    ("[database]\nconnection = sqlite:///a$hush", "write it as $$"),
    (f"[DEFAULT]\ntransport_ur = {BUS}", "did you mean [DEFAULT] transport_url?"),
    (f"[DEFAULT]\ntransport-url = {BUS}", "did you mean [DEFAULT] transport_url?"),
    (f"[DEFAULT]\nbroker_url = {BUS}", "did you mean [DEFAULT] transport_url?"),
    (f"{RABBIT}\nrabbit_hosts = 127.0.0.1", "did you mean [DEFAULT] transport_url?"),
    (f"[default]\ntransport_url = {BUS}", "belongs in [DEFAULT]"),
    (f"[scheduler]\ntransport_url = {BUS}", "belongs in [DEFAULT]"),
    (f"{RABBIT}\ntransport_url = {BUS}", "belongs in [DEFAULT]"),
    ("[DEFAULT]\ntransport_url =", "is blank"),
    (f"[DEFAULT]\ntransport_url = {BUS}?sll=true", "'sll' is no option of"),
    (f"[DEFAULT]\ntransport_url = {BUS}?ssl", "the option ssl needs a value"),
    (f"[DEFAULT]\ntransport_url = {BUS}?ssl=", "the option ssl needs a value"),
    (f"[DEFAULT]\ntransport_url = {BUS}v&ssl=true", "needs a ? between"),
    (f"{RABBIT}\nsll = true", f"did you mean {RABBIT} ssl?"),
    (f"{RABBIT}\ntls = true", f"did you mean {RABBIT} ssl?"),
    (f"{RABBIT}\nrabbit_use_ssl = True", f"did you mean {RABBIT} ssl?"),
    (f"{RABBIT}\nssl_cafile = ca.pem", f"did you mean {RABBIT} ssl_ca_file?"),
    (f"{RABBIT}\nrabbit_quorum_queues = true", f"did you mean {RABBIT} rabbit_quorum_queue?"),
    ("[oslo_messaging_rabit]\nssl = true", f"belongs in {RABBIT}"),
    ("[rabbitmq]\nssl = true", RABBIT),
    ("[DEFAULT]\nssl = true", RABBIT),
    (f"{RABBIT}\nssl =", "is blank"),
    ("[api]\ntokens_fle = t", "did you mean [api] tokens_file?"),
    ("[api]\ntokens = t", "did you mean [api] tokens_file?"),
    ("[http]\ntokens_file = t", "[http] tokens_file: belongs in [api]"),
    ("[http]\ntoken_file = t", "did you mean [api] tokens_file?"),
    ("[api]\ntokens_file =", "is blank"),
    ("[api]\ncertfile = c", "did you mean [api] cert_file?"),
    ("[api]\nssl_certificate = c", "did you mean [api] cert_file?"),
    ("[oslo_policy]\npolicy_fle = p", "did you mean [oslo_policy] policy_file?"),
    ("[oslo.policy]\npolicy_file = p", "belongs in [oslo_policy]"),
    ("[oslo_policy]\npolicy_file =", "is blank"),
    ("[scheduler]\nenable_new_host = false", "did you mean [scheduler] enable_new_hosts?"),
    ("[schedular]\nenable_new_hosts = false", "belongs in [scheduler]"),
    ("[DEFAULT]\nenable_new_hosts = false", "belongs in [scheduler]"),
    ("[agent]\nreserved_host_memory_mb = 1", "did you mean [agent] reserved_memory_mb?"),
    ("[agent]\nreserved_cpus =", "is blank"),
    ("[nova]\nconfig_file = nova.conf", "did you mean [nova] config_files?"),
    ("[nova]\nconfig_files =", "is blank"),
    ("[scheduler]\nhost_timeout = soon", "[scheduler] host_timeout: must be a number, not 'soon'"),
    ("[scheduler]\nhost_timeout = nan", "must be a number"),
    ("[scheduler]\nproject_storage_mb = 2.000", "'2.000' is ambiguous: write 2000, or 2"),
]


def refusal(text, *others):
    Path("my.conf").write_text(text)
    with pytest.raises(errors.InvalidConfig) as raised:
        Client(config_file=[*others, "my.conf"])
    assert "hush" not in str(raised.value)
    return str(raised.value)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def usual(tmp_path):
    return tmp_path / ".scheduler"


@pytest.mark.parametrize(("text", "cause"), SLIPS)
def test_a_slip_is_refused_with_its_line_alone_and_beside_a_shared_file(text, cause):
    Path("nova.conf").write_text(SHARED)
    for found in refusal(text), refusal(text, "nova.conf"):
        assert found.startswith("my.conf: line 2: ") and cause in found


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"[oslo_messaging_notifications]\ntransport_url = {BUS}", "[DEFAULT] transport_url?"),
        (f"[database]\nslave_connection = {DB}", "[database] connection?"),
        ("[oslo_policy]\npolicy_dirs = policy.d", "[oslo_policy] policy_file?"),
        ("[api]\nauth_strategy = keystone", "[api] tokens_file?"),
        ("[http]\ncert_file = c", "belongs in [api]"),
        ("[DEFAULT]\ncpu_allocation_ratio = 0.5", "belongs in [agent]"),
        ("[agent]\nreserved_ram = 1", "did you mean [agent] reserved_"),
    ],
)
def test_what_may_be_another_services_is_a_slip_in_a_file_of_our_own(text, cause):
    assert cause in refusal(text)


def test_a_command_changes_nothing_and_the_api_does_not_start(run, tmp_path):
    Path("my.conf").write_text(f"[database]\nconection = {DB}\n")
    assert run("host", "disable", "h", "--config-file=my.conf")[0] == 2
    assert not (tmp_path / "state").exists()
    Path("my.conf").write_text("[api]\ntokens_fle = t\nbind = 127.0.0.1:0\n")
    command = [*SCHEDULER, "api", "--config-file=my.conf"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "my.conf: line 2: [api] tokens_fle" in done.stderr) == (2, True)


def test_two_values_in_one_file_are_refused_but_a_later_file_overrides(sqlite_ledger):
    first, second = (
        f"[database]\nconnection = {DB}\n",
        f"[Database]\nconnection = {sqlite_ledger}\n",
    )
    assert refusal(first + second).endswith(
        "line 4: [database] connection: has another value at line 2"
    )
    Path("a").write_text(first + "[api]\ntokens_file =\n")
    Path("b").write_text(second * 2 + "[api]\ntokens_file = t\n[agent]\nscript = a\nscript = b\n")
    with Client(config_file=["a", "b"]) as client:
        assert str(client) == f"the ledger at {sqlite_ledger}"


@pytest.mark.parametrize(
    ("ours", "destination"),
    [
        ("[database]\nconnection = sqlite:///own.db", "own.db"),
        (f"[DEFAULT]\ntransport_url = {BUS}\n[database]\nconnection =", "broker at 127.0.0.1:1"),
    ],
)
def test_a_shared_file_works_without_a_word(recwarn, ours, destination):
    Path("nova.conf").write_text(SHARED + ours)
    # A warning is given once for each place, so this has a path of its own.
    with Client(config_file=Path("nova.conf").absolute()) as client:
        assert str(client).endswith(destination)
    assert [one for one in recwarn if "ignoring" in str(one.message)] == []


def test_only_a_file_that_names_no_database_gets_the_local_ledger():
    assert "[api_database] connection: is not the ledger" in refusal(SHARED)
    Path("nova.conf").write_text(SHARED.replace(DB, ""))
    with Client(config_file="nova.conf") as client:
        assert str(client).endswith("aggregate-scheduler/ledger.db")


def test_no_option_of_a_library_is_taken_for_a_slip(recwarn):
    listed = [*log_options.list_opts(), *messaging_options.list_opts()]
    plugins = loading.get_available_plugin_loaders()
    keystone = [o for name in plugins for o in loading.get_auth_plugin_conf_options(name)]
    keystone += [*loading.get_session_conf_options(), *loading.get_adapter_conf_options()]
    values = {
        (getattr(group, "name", group) or "DEFAULT", option.dest): option.default
        for group, options in [*listed, ("nova", keystone), ("placement", keystone)]
        for option in options
        if not option.dest.startswith("tls_")
    }
    lines = [f"[{section}]\n{name} = {value or 0}\n" for (section, name), value in values.items()]
    Path("my.conf").write_text("".join(line for line in lines if "[placement]" not in line))
    Path("more.conf").write_text("".join(lines))
    for file in "my.conf", "more.conf":
        Client(connection="sqlite://", config_file=file).close()
    assert [one for one in recwarn if "ignoring" in str(one.message)] == []


def test_an_option_that_is_like_none_of_ours_is_only_warned_of():
    Path("later.conf").write_text("[scheduler]\nof_a_later_release = 1\n")
    with pytest.warns(UserWarning, match=r"line 2: ignoring \[scheduler\] of_a_later_release"):
        Client(config_file="later.conf").close()


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("OS_DATABASE__CONECTION", DB, "did you mean [database] connection?"),
        ("OS_DB__CONNECTION", DB, "belongs in [database]"),
        ("OS_DATABASE_CONNECTION", DB, "did you mean OS_DATABASE__CONNECTION?"),
        ("OS_database__connection", DB, "did you mean OS_DATABASE__CONNECTION?"),
        ("OS_TRANSPORT_URL", BUS, "did you mean OS_DEFAULT__TRANSPORT_URL?"),
        ("OS_DATABASE__CONNECTION", "", "is blank"),
        ("OS_DEFAULT__TRANSPORT_URL", "", "is blank"),
        ("OS_API__TOKEN_FILE", "t", "did you mean [api] tokens_file?"),
        ("OS_SCHEDULER__HOST_TIMEOUT", "soon", "must be a number"),
    ],
)
def test_a_slip_in_the_environment(monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    found = refusal("")
    assert found.startswith(f"{variable}: ") and cause in found


def test_the_variables_of_other_openstack_programs_are_no_slips(monkeypatch):
    for name in "AUTH_URL", "TOKEN", "CERT", "KEY", "DEFAULT__HOST":
        monkeypatch.setenv(f"OS_{name}", "theirs")
    monkeypatch.setenv("OS_API_DATABASE__CONNECTION", DB)
    with Client() as client:
        assert client.list_hosts() == []


@pytest.mark.parametrize("argument", ["transport_url", "connection"])
def test_a_blank_argument_does_not_select_the_local_ledger(argument):
    with pytest.raises(errors.InvalidConfig, match="is blank"):
        Client(**{argument: ""})


def test_a_directory_of_files_is_read_and_checked(run, usual):
    (file := usual / "scheduler.conf.d/db.conf").parent.mkdir()
    file.write_text("[database]\nconnection = sqlite:///own.db\n")
    assert "own.db" in run("db", "upgrade")[1]
    file.write_text("[database]\nconection = sqlite:///own.db\n")
    assert f"{file}: line 2: " in run("host", "list")[2]
    file.rename(file.with_suffix(".cnf"))
    assert "db.cnf: is not read unless its name ends in .conf" in run("host", "list")[2]


@pytest.mark.skipif(Path("/etc/scheduler").exists(), reason="this machine has a configuration")
def test_a_file_that_would_be_passed_over_does_not_leave_the_local_ledger(run, usual):
    (usual / "scheduler.conf").rename(usual / "worker.conf")
    assert "worker.conf: is not read by default" in run("host", "list")[2]
    (usual / "worker.conf").unlink()
    assert run("host", "list")[0] == 0
    (usual / "scheduler.conf").symlink_to("gone")
    assert "scheduler.conf: No such file" in run("host", "list")[2]


@pytest.mark.parametrize("form", ["table", "json", "value", "csv"])
def test_an_empty_answer_from_the_default_ledger_says_so(run, tmp_path, monkeypatch, form):
    status, output, remark = run("host", "list", "-f", form)
    assert status == 0 and "ledger" not in output
    assert f"this is from the ledger at sqlite:///{tmp_path}/state/" in remark
    assert all("is from the ledger at" in run(name)[2] for name in ("status", "export"))
    assert run("stack", "list", "-f", form)[2] == ""
    monkeypatch.setenv("OS_DATABASE__CONNECTION", "sqlite:///own.db")
    assert "ledger" not in run("host", "list", "-f", form)[2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(encoding):
    text = "[database]\n# café\nconnection = sqlite:///own.db\n"
    Path("my.conf").write_text(text, encoding, newline="\r\n")
    with Client(config_file="my.conf") as client:
        assert str(client).endswith("own.db")
    conf = _config.load_foreign(["."])
    conf.register_opts(_config.options.DATABASE, "database")
    assert conf.database.connection == "sqlite:///own.db"


def test_a_file_is_utf_8_in_any_locale():
    Path("my.conf").write_text("# café\n", "utf-8")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*SCHEDULER, "stack", "list", "--config-file=my.conf"]
    assert subprocess.run(command, env=environment, capture_output=True).returncode == 0


def test_a_line_that_cannot_be_read_is_not_quoted():
    assert refusal("[database]\n\n  password: hush: hush").startswith("my.conf:3: ")
    assert refusal(f"connection = {DB}").startswith("my.conf: line 1: needs a section")
    Path("latin").write_bytes(b"[scheduler]\n# caf\xe9")
    assert refusal("", "latin").startswith("latin: line 2: is not text in UTF-8")


@pytest.mark.parametrize("rule", ["", "''", '" "', "[]"])
def test_a_blank_access_rule_lets_nobody_in(rule):
    Path("policy.yaml").write_text(f"list_hosts: role:reader\napply: {rule}\n")
    assert "policy.yaml: line 2: apply: is blank" in refusal("")


def test_access_rules_that_would_not_be_read():
    Path("policy.yml").write_text("select_destinations: rule:operator")
    assert "policy.yml: is not read" in refusal("")
    Path("policy.yaml").symlink_to("gone")
    assert "policy.yaml: No such file" in refusal("")
