import pytest

from scheduler import Simulation, errors
from scheduler.conductor import launch
from tests.support.shapes import ask, host, in_order, start


class Builder:
    def __init__(self, simulation, broken="", meanwhile=lambda: None):
        self.simulation, self.broken, self.meanwhile, self.tried = simulation, broken, meanwhile, []

    def __call__(self, selection):
        states = {claim["claim_id"]: claim["state"] for claim in self.simulation.list_claims()}
        self.tried.append((selection["host"], states[selection["claim_id"]]))
        if len(self.tried) == 1:
            self.meanwhile()
        if selection["host"] in self.broken:
            raise OSError(f"no disk on {selection['host']}")


def cloud(names, **options):
    return Simulation({"hosts": in_order(names, gpus=1)}, **options)


def claims(simulation):
    return {claim["instance_uuid"]: claim["host"] for claim in simulation.list_claims()}


def test_a_failed_build_moves_to_an_alternate_and_each_is_confirmed_first():
    simulation = cloud("abc")
    build = Builder(simulation, broken="a")
    (outcome,) = launch(simulation, ask("u1", gpus=1), build)
    assert build.tried == [("a", "active"), ("b", "active")]
    assert (outcome.built, outcome.selection["host"]) == (True, "b")
    assert claims(simulation) == {"u1": "b"}


def test_when_the_alternate_has_filled_it_asks_again_without_the_failed_host():
    simulation = cloud("abc", max_alternates=1)
    build = Builder(simulation, "a", meanwhile=lambda: start(simulation, "rival", gpus=1))
    (outcome,) = launch(simulation, ask("u1", gpus=1), build)
    assert [name for name, _ in build.tried] == ["a", "c"]
    assert outcome.built
    assert claims(simulation) == {"rival": "b", "u1": "c"}


def test_with_nowhere_left_it_ends_failed_and_holding_nothing():
    simulation = cloud("ab")
    build = Builder(simulation, "a", meanwhile=lambda: start(simulation, "rival", gpus=1))
    (outcome,) = launch(simulation, ask("u1", gpus=1), build)
    assert (outcome.built, outcome.selection) == (False, None)
    assert str(outcome.error) == "no disk on a"
    assert outcome.error.__notes__[0].startswith("It could not go elsewhere: NoValidHost")
    assert claims(simulation) == {"rival": "b"}


def test_it_gives_up_after_its_attempts():
    simulation = cloud("abcd")
    (outcome,) = launch(simulation, ask(gpus=1), Builder(simulation, "abcd"), max_attempts=2)
    assert (str(outcome.error), claims(simulation)) == ("no disk on b", {})


def test_a_claim_that_expired_behind_a_slow_build_is_asked_for_again():
    simulation = cloud("ab")
    build = Builder(simulation, meanwhile=lambda: simulation.advance(301))
    outcomes = launch(simulation, ask(gpus=1, count=2), build)
    assert [outcome.built for outcome in outcomes] == [True, True]
    assert sorted(claims(simulation).values()) == ["a", "b"]


def test_a_refused_request_is_raised():
    with pytest.raises(errors.NoValidHost):
        launch(cloud("a"), ask(gpus=1, count=2), print)


def test_a_repeated_launch_never_releases_an_instance_that_may_be_running():
    simulation = cloud("ab")
    launch(simulation, ask("u1", gpus=1), Builder(simulation))
    simulation.update_capabilities(host("a", gpus=1, fault="too hot"))
    (outcome,) = launch(simulation, ask("u1", gpus=1), Builder(simulation))
    assert isinstance(outcome.error, errors.Conflict)
    assert claims(simulation) == {"u1": outcome.selection["host"]} == {"u1": "a"}


def test_a_device_that_fails_before_its_claim_is_confirmed_is_left_for_another():
    simulation = cloud("abc")

    def fail():
        simulation.update_capabilities(host("b", gpus=1, fault="too hot"))

    launch(simulation, ask("u1", "u2", gpus=1), Builder(simulation, meanwhile=fail))
    assert claims(simulation) == {"u1": "a", "u2": "c"}


def test_a_build_that_would_never_run_is_refused():
    async def build(selection):
        pass

    with pytest.raises(TypeError, match="plain function"):
        launch(cloud("a"), ask(), build)
