"""Files as people save them give the same result, or the file, the line and the cause."""

import gzip
import json
import warnings
from pathlib import Path

import pytest
from keystoneauth1 import loading
from oslo_log import _options as log_options
from oslo_messaging import opts as messaging_options

from scheduler import Client, Simulation, errors
from scheduler._model.input import documents
from scheduler._model.input.documents import load_document
from scheduler._replay import traces

FLEET = """\
aggregates:
  lab:
    hosts: no, 00[7,8]
flavors:
  m1.small:
    vcpus: "1"
    extra_specs:
      resources:PGPU: 0
hosts:
  - name: no
    traits: A, B
    inventory: {VCPU: "4"}
  - name: 007
    inventory:
      VCPU: 4
"""
ALIAS_BOMB = "a0: &a0 {k: v}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 10)}]}}\n" for n in range(12)
)


@pytest.fixture
def applied(run):
    Path("fleet.yaml").write_text(FLEET)
    assert run("apply", "fleet.yaml")[0] == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_fleet_file_from_windows_with_lists_as_text(as_json, encoding):
    Path("fleet.yaml").write_text(FLEET + "---\n", encoding, newline="\r\n")
    as_json("apply", "fleet.yaml")
    assert as_json("aggregate", "show", "lab")["members"] == ["007", "no"]
    assert [host["name"] for host in as_json("host", "list", "--trait=A,B")] == ["no"]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("    traits", "    trats", "line 11: hosts[0].trats: unknown key; did you mean 'traits'?"),
        ("VCPU: 4\n", "VCPU: four\n", "line 15: hosts[1].inventory.VCPU.total: must be a valid"),
        ('vcpus: "1"', "vcpus: -1", "line 6: flavors.m1.small.vcpus: must be greater"),
        ("PGPU: 0", "PGPU: x", "line 8: flavors.m1.small.extra_specs.resources:PGPU: must be"),
        ("name: 007", "name: no", "line 13: hosts[1]: name: 'no' is already hosts[0]"),
        ("- name: 007\n   ", "-", "line 13: hosts[1].name: is required"),
        ("traits: A, B", "used: {X: 1}", "line 11: hosts[0]: used.X: no has no such inventory"),
        ("hosts: no, 00[7,8]", "stack: x", "line 3: aggregates.lab.stack: no stack is named"),
        ("A, B", "[!A ]", "line 11: the tag '!A' is not read; put text with ! in quotes"),
        ("no, 00[7,8]", "[*.lab]", "line 3: put text that starts with * in quotes"),
        ("A, B", "&a [*a]", "line 11: no anchor &a ends above"),
        ("A, B", "A\x1b", r"line 11: has the control character '\x1b'"),
        ("A, B", "[" * 200, "line 11: is nested more than 100 deep"),
        ("flavors:", "---\nflavors:", "line 4: a second document starts here"),
        (FLEET, ALIAS_BOMB, "line 9: up to here, with any aliases written out, it is larger"),
    ],
)
def test_a_fault_in_a_fleet_file(run, old, new, expected):
    Path("fleet.yaml").write_text(FLEET.replace(old, new))
    assert f"InvalidPolicy: fleet.yaml: {expected}" in run("apply", "fleet.yaml")[2]


def test_each_fault_in_a_json_file_has_its_line(run):
    fleet = {"hosts": [{"name": "a", "x": 1}, {"name": "b", "y": 1}]}
    Path("fleet.json").write_text(json.dumps(fleet, indent="\t"))
    expected = "fleet.json: line 5: hosts[0].x: unknown key; line 9: hosts[1].y: unknown key"
    assert expected in run("apply", "fleet.json")[2]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("select file", "file: line 3: request.flavor.swap: must be"),
        ("explain file --vcpus=2", "file: line 3: request.flavor.swap: must be"),
        ("lease create file --duration=1h", "file: line 3: request.flavor.swap: must be"),
        ("hints --request=file", "file: line 3: request.flavor.swap: must be"),
        ("select file --swap-mb=y", "request.flavor.swap: must be a valid integer, not 'y'"),
        ("select --extra-spec=a=1 --extra-spec=a=2", "--extra-spec: a is given twice"),
        ("aggregate create a --metadata=a=1 --metadata=a=2", "--metadata: a is given twice"),
    ],
)
def test_a_fault_in_a_request_is_blamed_on_the_file_or_on_the_option(run, command, expected):
    Path("file").write_text("flavor:\n  vcpus: 1\n  swap: x\n")
    assert run(*command.split())[2].startswith(f"scheduler: InvalidRequest: {expected}")


def test_a_fault_in_the_file_of_a_stack_or_a_replay(run):
    Path("stack").write_text("driver: filter\nfilers: []\n")
    assert "stack: line 2: stacks.s.filers" in run("stack", "create", "s", "stack")[2]
    Path("trace").write_text("{}")
    assert "stack: line 1: driver: unknown key" in run("replay", "trace", "--fleet=stack")[2]


@pytest.mark.parametrize(
    "keeping_off", ["--ignore-host=no,007", "--hint=different_host=a, b", "request.yaml"]
)
def test_a_list_with_commas_in_a_request(applied, run, keeping_off):
    for name, instance in ("no", "a"), ("007", "b"):
        assert run("select", "--vcpus=1", f"--force-host={name}", f"--instance={instance}")[0] == 0
    Path("request.yaml").write_text("ignore_hosts: no, 007")
    assert "NoValidHost" in run("select", "--vcpus=1", keeping_off)[2]


def test_the_first_mapping_of_a_merge_wins():
    text = b"- &a {x: 1}\n- &b {x: 2, y: 2, z: 2}\n- {z: 3, <<: [*a, *b]}"
    assert load_document(text)[2] == {"x": 1, "y": 2, "z": 3}


def test_a_file_past_the_limit_is_not_read_whole(run, monkeypatch):
    monkeypatch.setattr(documents, "MAX_FILE_BYTES", 1000)
    Path("fleet.yaml").write_text("#" * 1001)
    Path("jobs.swf.gz").write_bytes(gzip.compress(b" " * 1001))
    for command, file in ("apply", "fleet.yaml"), ("replay", "jobs.swf.gz"):
        assert f"{file}: is larger than 1,000 bytes" in run(command, file)[2]


@pytest.mark.parametrize(
    ("read", "text", "expected"),
    [
        (traces.read_requests, '\n{"count": 1, "count": 2}', "line 2: the key 'count' is repeated"),
        (traces.read_nodes, "\nMy nodes\nsn,gpu", "line 2: has no column 'sn'"),
        (
            traces.read_nodes,
            "sn,cpu_milli,memory_mib,gpu\na,1,1,1\na,1,1,1",
            "line 3: sn: 'a' is repeated",
        ),
        *(
            (
                lambda path: traces.read_pods(path, [{"capabilities": {"gpu_model": "T4"}}]),
                f"cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n1,1,1,1,T4|A10\n1,1,1,1,{spec}",
                "line 3: gpu_spec: no node has the model .*did you mean 'T4'",
            )
            for spec in ("t4", '"V100, T4"')
        ),
        (
            traces.read_nodes,
            "sn,cpu_milli,memory_mib,gpu,modle\na,1,1,1,T4",
            "line 1: has 'modle'; did you mean 'model'",
        ),
    ],
)
def test_a_trace_drops_no_repeated_or_misspelt_key(tmp_path, read, text, expected):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(errors.InvalidRequest, match=f"trace: {expected}"):
        read(str(tmp_path / "trace"))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            b"[scheduler]\n\nhost_timeout = soon",
            r"line 3: \[scheduler\] host_timeout: must be a number, not 'soon'",
        ),
        (b"\xef\xbb\xbf[scheduler]", "line 1: save it as UTF-8, without a byte-order mark"),
        (b"[database]\nconnection sqlite://", r"line 2: \[database\] connection: needs an ="),
        (b"[database]\nconnection = sqlite:///a # b", "line 2: .*a comment needs a line of its"),
        (b"[database]\nconnection = sqlite:///a\n  b = 1", "line 2: .*a line below is indented"),
        (b"[database]\nconnection = sqlite:///a\n [agent]", "line 2: .*a line below is indented"),
        (b"[database]\nconnection = sqlite:///a$b", r"line 2: .*write it as \$\$$"),
        (b"[scheduler]\n# caf\xe9", "line 2: save it as UTF-8"),
    ],
)
def test_a_fault_in_a_configuration_file(tmp_path, monkeypatch, content, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.conf").write_bytes(content)
    with pytest.raises(errors.InvalidConfig, match=f"my.conf: {expected}"):
        Client(config_file=tmp_path / "my.conf")


def test_a_repeated_option_or_a_misspelt_section_is_warned_of(tmp_path):
    file = tmp_path / "my.conf"
    file.write_text(
        "[scheduler]\nhost_timeout = 5\nhost_timeout = 6\n[schedular]\nclaim_timeout = 9\n"
        "[agent]\nscript = a\nscript = b\n[api_database]\nconnection = nova's own\n"
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        Client(config_file=file).close()
    assert [str(one.message) for one in caught if one.category is UserWarning] == [
        f"{file}: line 3: [scheduler] host_timeout is repeated, and the last one counts",
        f"{file}: line 5: ignoring [schedular] claim_timeout; it belongs in [scheduler]",
    ]


def test_a_decimal_comma_in_a_ratio_is_warned_of():
    fleet = {"aggregates": {"a": {"metadata": {"cpu_allocation_ratio": "1,5"}}}}
    (warning,) = Simulation().apply(fleet)["warnings"]
    assert "'1,5' is a list, whose smallest counts" in warning


def test_no_option_of_a_library_is_taken_for_a_slip(tmp_path):
    listed = [*log_options.list_opts(), *messaging_options.list_opts()]
    plugins = loading.get_available_plugin_loaders()
    keystone = [o for name in plugins for o in loading.get_auth_plugin_conf_options(name)]
    keystone += [*loading.get_session_conf_options(), *loading.get_adapter_conf_options()]
    names = {
        (getattr(group, "name", group) or "DEFAULT", option.dest)
        for group, options in [*listed, ("nova", keystone)]
        for option in options
    } - {("DEFAULT", "transport_url")}
    file = tmp_path / "libraries.conf"
    file.write_text("".join(f"[{section}]\n{name} = 1\n" for section, name in names))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Client(connection="sqlite://", config_file=file).close()
    assert [str(one.message) for one in caught if "ignoring" in str(one.message)] == []
