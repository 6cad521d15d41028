"""Files as people save them give the same result, or the file, the line and the cause."""

import gzip
import json
from pathlib import Path

import pytest

from scheduler import Simulation, errors
from scheduler._model.input import documents
from scheduler._model.input.documents import load_document
from scheduler._replay import request_traces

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
        (
            request_traces.read_requests,
            '\n{"count": 1, "count": 2}',
            "line 2: the key 'count' is repeated",
        ),
        (request_traces.read_nodes, "\nMy nodes\nsn,gpu", "line 3: has no column 'cpu_milli'"),
        (
            request_traces.read_nodes,
            "T\nsn,cpu_milli,memory_mib,gpu\na,64.000,1,1",
            "line 3: .*ambiguous",
        ),
        (
            request_traces.read_nodes,
            "sn,cpu_milli,memory_mib,gpu\na,1,1,1\na,1,1,1",
            "line 3: sn: 'a' is repeated",
        ),
        *(
            (
                lambda path: request_traces.read_pods(
                    path, [{"capabilities": {"gpu_model": "T4"}}]
                ),
                f"cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n1,1,1,1,T4|A10\n1,1,1,1,{spec}",
                "line 3: gpu_spec: no node has the model .*did you mean 'T4'",
            )
            for spec in ("t4", '"V100, T4"')
        ),
        (
            request_traces.read_nodes,
            "sn,cpu_milli,memory_mib,gpu,modle\na,1,1,1,T4",
            "line 1: has 'modle'; did you mean 'model'",
        ),
    ],
)
def test_a_trace_drops_no_repeated_or_misspelt_key(tmp_path, read, text, expected):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(errors.InvalidRequest, match=f"trace: {expected}"):
        read(str(tmp_path / "trace"))


NODES = "sn,cpu_milli,memory_mib,gpu,model\na,64000,262144,2,T4\n"


@pytest.mark.parametrize(
    "text",
    [
        f"Nodes, as of May; all of them,,,,\n\n{NODES}",
        "sep=;\n" + NODES.replace(",", ";"),
        NODES.replace("64000", "6.4000E+04"),
        NODES.replace(",", ";").replace("64000", "6,4E+04"),
        NODES.replace("cpu_milli", "CPU milli"),
        NODES + NODES.partition("\n")[0],
    ],
)
def test_a_trace_from_a_spreadsheet(tmp_path, text):
    (tmp_path / "clean").write_text(NODES)
    (tmp_path / "saved").write_text(text)
    (node,) = request_traces.read_nodes(str(tmp_path / "saved"))
    assert [node] == request_traces.read_nodes(str(tmp_path / "clean"))
    assert node["inventory"]["VCPU"] == 64_000


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (
            "flavors:\n  f: {memory_mb: 8.000}",
            "f.memory_mb: '8.000' is ambiguous: write 8000, or 8",
        ),
        ("flavors:\n  f: {memory_mb: 8.192}", "f.memory_mb: must be a valid integer"),
        ("flavors:\n  f: {memory_mb: 8,000}", "f.000: unknown key"),
        ("flavors:\n  f: {vcpus: , memory_mb: 1}", "flavors.f.vcpus: is blank"),
        ("flavors:\n  f: {<<: {vcpus: }}", "flavors.f.vcpus: is blank"),
        ("flavors:\n  f: {extra_specs: {resources:MEMORY_MB: 8.000}}", "is ambiguous"),
        ("hosts:\n- {name: h, inventory: {DISK_GB: 2.000}}", "DISK_GB.total: '2.000' is ambig"),
        ("hosts:\n- {name: h, inventory: {VCPU: {total: 8, reserved: }}}", "reserved: is blank"),
        ("hosts:\n- {name: h, inventory: {A: {total: 1, max_unit: 4.000}}}", "is ambiguous"),
        ("hosts:\n- {name: h, inventory: {A: 9000}, used: {A: 8.000}}", "used.A: '8.000' is ambi"),
        ("hosts:\n- {name: h, used: {MEMORY_MB: 8.192}}", "write 8192, or 8.1920"),
        ("hosts:\n- {name: h, capabilities: {gpus: }}", "capabilities.gpus: is blank"),
        ("hosts:\n- {name: h, capabilities: {mhz: 2,400}}", "write the number without a comma"),
        ("aggregates:\n  a: {stack: }", "aggregates.a.stack: is blank"),
        ("aggregates:\n  a: {priority: 1.000}", "is ambiguous"),
        ("stacks:\n  s: {weighers: {RAMWeigher: {multiplier: }}}", "multiplier: is blank"),
        ("stacks:\n  s: {filters: [{name: IoOpsFilter, max_io_ops_per_host: }]}", "is blank"),
    ],
)
def test_a_blank_or_ambiguous_value_in_a_fleet_file(run, entry, expected):
    Path("fleet.yaml").write_text(entry)
    status, _, complaint = run("apply", "fleet.yaml")
    assert (status, "fleet.yaml: line 2: " in complaint) == (2, True)
    assert expected in complaint


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("count:", "count: is blank"),
        ("project_id:", "project_id: is blank"),
        ("hints: {different_host: }", "hints.different_host: is blank"),
        ("instances: [{flavor: {vcpus: }}]", "instances[0].flavor.vcpus: is blank"),
        ("count: 1.000", "request.count: '1.000' is ambiguous"),
    ],
)
def test_a_blank_or_ambiguous_value_in_a_request(applied, run, line, expected):
    Path("file").write_text(f"flavor: m1.small\n{line}\n")
    assert f"file: line 2: {expected}" in run("select", "file")[2]


def test_empty_sections_nulls_and_plain_decimals_are_fine(as_json):
    Path("fleet.yaml").write_text(
        "aggregates:\n  # lab: {}\n"
        "stacks:\n  s:\n    filters:\n    weighers:\n      RAMWeigher:\n      CPUWeigher: 1.500\n"
        "flavors:\n  f:\n    vcpus: null\n    memory_mb: 2e3\n    extra_specs:\n"
        "hosts:\n- name: h\n  traits:\n  children:\n  fault:\n  used: {PGPU: 0.500}\n"
        "  inventory: {PGPU: {total: 2.0, allocation_ratio: 1.500}}\n"
    )
    as_json("apply", "fleet.yaml")
    assert as_json("host", "list")[0]["free"] == {"PGPU": 2.5}
    assert as_json("export")["flavors"] == {"f": {"memory_mb": 2000}}
    assert as_json("stack", "show", "s")["weighers"] == {"RAMWeigher": {}, "CPUWeigher": 1.5}


@pytest.mark.parametrize(
    ("fault", "state"),
    [*((word, "up") for word in ("no", "None", "off", "'false'", "0", "ok")), ("no fan", "faulty")],
)
def test_a_fault_that_says_there_is_none(as_json, fault, state):
    Path("fleet.yaml").write_text(f"hosts:\n- {{name: h, inventory: {{VCPU: 1}}, fault: {fault}}}")
    as_json("apply", "fleet.yaml")
    assert as_json("host", "list")[0]["state"] == state


def test_a_decimal_comma_in_a_ratio_is_warned_of():
    fleet = {"aggregates": {"a": {"metadata": {"cpu_allocation_ratio": "1,5"}}}}
    (warning,) = Simulation().apply(fleet)["warnings"]
    assert "'1,5' is a list, whose smallest counts" in warning
