"""oslo.policy rules decide who may use which call and which hint."""

from importlib.metadata import entry_points

import pytest
from oslo_context.context import RequestContext

from scheduler import Client, Simulation, _config, errors
from scheduler._service.registry import CALLS
from scheduler._service.service import Service
from tests.support.cloud import write_config
from tests.support.shapes import OPEN_TO_ALL, TENANT, ask, host, select


@pytest.fixture
def ruled(tmp_path, sqlite_ledger, connect):
    """Connects, with a context, to a service whose policy.yaml holds `rules`."""
    connect(sqlite_ledger).apply({"hosts": [host("a"), host("b")]})

    def ruled(rules, context=None, **sections):
        (tmp_path / "policy.yaml").write_text(rules)
        file = write_config(tmp_path / "scheduler.conf", **sections)
        return connect(sqlite_ledger, config_file=file, context=context)

    return ruled


def test_a_tenant_is_refused_every_call_but_these(connect, sqlite_ledger):
    tenant, allowed = connect(sqlite_ledger, context=TENANT), set()
    for method in Service.methods:
        try:
            tenant._call(method, unheard_of=1)
        except errors.InvalidRequest:
            allowed.add(method)
        except errors.Forbidden:
            pass
    assert allowed == OPEN_TO_ALL


def test_client_has_every_call_but_those_between_workers():
    methods = {name for name in dir(Client) if not name.startswith("_")} - {"acting_as", "close"}
    assert methods == {name for name, call in CALLS.items() if call.rule}


def test_a_rule_opens_a_call_or_closes_one(ruled):
    rules = "list_hosts: role:reader or rule:operator\nrelease: not user_id:u-17"
    reader = ruled(rules, TENANT | {"roles": ["Reader"]})
    assert len(reader.list_hosts()) == 2
    select(reader, "u1")
    with pytest.raises(errors.Forbidden, match=r"release is not allowed: .* 'not user_id:u-17'"):
        reader.release("u1")
    with pytest.raises(errors.Forbidden, match="role:admin or role:service"):
        reader.export()


def test_callers_that_differ_only_in_what_a_rule_tests_get_their_own_verdicts():
    rules = {"export": "token.domain:lab and not user_id:u-2"}
    service = Service("sqlite://", _config.settings(_config.load(())), rules)

    def may_export(user, domain):
        try:
            return bool(
                service.call({"user": user, "token": {"domain": domain}}, None, "export", {})
            )
        except errors.Forbidden:
            return False

    callers = [("u-1", "lab"), ("u-2", "lab"), ("u-1", "shop"), ("u-1", "lab")]
    assert [may_export(*caller) for caller in callers] == [True, False, False, True]


def test_a_rule_opens_a_hint_or_closes_one(ruled):
    rules = "tuner: role:tuner\nhint:stack: rule:tuner\nhint: '!'\nhint:same_host: '@'"
    tuner = ruled(rules, TENANT | {"roles": ["tuner"]})
    assert [hint["name"] for hint in tuner.describe_hints()] == ["same_host", "stack"]
    select(tuner, hints={"stack": "default", "same_host": []})
    with pytest.raises(errors.Forbidden, match="the hint 'different_host'"):
        select(tuner, hints={"different_host": "x"})


def test_openstacks_usual_owner_rule_lets_an_owner_in_and_nobody_else(ruled):
    rules = "release: project_id:%(project_id)s\nany_project: project_id:%(project_id)s"
    owner = ruled(rules, TENANT)
    select(owner, "u1")
    assert not ruled(rules, TENANT | {"project_id": "web"}).release("u1")["released"]
    with pytest.raises(errors.Forbidden):
        ruled(rules, {"user_id": "no-project"}).release("u1")
    assert owner.release("u1")["released"]


def test_an_empty_context_is_always_an_operator_and_a_named_user_is_not(ruled):
    assert ruled("operator: role:cloud_admin").apply({})["version"] == 1
    for context in (
        {"roles": ["service"], "is_empty": True},
        RequestContext(user_name="ada", overwrite=False),
    ):
        with pytest.raises(errors.Forbidden):
            ruled("operator: role:admin", context).apply({})


def test_acting_for_other_projects_is_a_rule_too(ruled):
    auditor = ruled("any_project: role:member", TENANT)
    select(auditor, project_id="web")
    assert [claim["project_id"] for claim in auditor.list_claims()] == ["web"]
    with pytest.raises(errors.Forbidden):
        auditor.explain(ask())


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("aply: role:root", "the rule aply: nothing uses it; did you mean 'apply'"),
        ("apply: admin", "the rule apply: 'admin' cannot be read"),
        ("apply: role:a or", "cannot be read"),
        ("apply: rule:nobody", "the rule apply: refers to itself, or to a rule that does not"),
        ("release: user_id:%(user_id)s", r"%\(user_id\)s is not known here"),
        ("apply: role:a or (https://policy.example/allow)", "asks a server"),
        ("apply: [role:a]", "must map names to rules"),
        ("apply: a\napply: b", "line 2: the key 'apply' is repeated"),
    ],
)
def test_a_bad_policy_file_is_refused(ruled, rules, cause):
    with pytest.raises(errors.InvalidConfig, match=cause):
        ruled(rules)


def test_a_policy_file_that_was_named_must_exist(ruled, tmp_path):
    with pytest.raises(errors.InvalidConfig, match=r"rules\.json: No such file"):
        ruled("", oslo_policy={"policy_file": "rules.json"})
    (tmp_path / "rules.json").write_text('{"export": "!"}')
    with pytest.raises(errors.Forbidden):
        ruled("", oslo_policy={"policy_file": "rules.json"}).export()


def test_a_misspelt_rule_for_a_built_in_hint_does_not_leave_it_open(ruled):
    names = entry_points(group="scheduler.filters").names - {"NumericCapabilityFilter"}
    stack = {"filters": sorted(names), "weighers": ["ProximityWeigher"]}
    for hint in Simulation({"stacks": {"default": stack}}).describe_hints():
        with pytest.raises(errors.InvalidConfig, match=f"did you mean '{hint['name']}'"):
            ruled(f"hint:{hint['name']}s: rule:operator", TENANT)
