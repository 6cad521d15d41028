"""Ordering and silence."""

import contextlib

import pytest

from scheduler import Simulation, errors
from scheduler._engine.fleet import accounting
from scheduler._ledger.ledger import Ledger
from tests.support.ledgers import execute
from tests.support.shapes import ask, free, host, start
from tests.support.world import call, is_up


def report(used, seq=None, boot_id="first", **rest):
    return host("h", gpus=4, used={"PGPU": used}, seq=seq, boot_id=boot_id if seq else None, **rest)


def free_after(simulation, *reports):
    for one in reports:
        simulation.update_capabilities(one)
    return free(simulation, "h")


def test_a_late_report_brings_no_capacity_back():
    assert free_after(Simulation(), report(3, seq=8), report(0, seq=7)) == 1


def test_a_report_that_predates_a_claim_brings_no_capacity_back():
    simulation = Simulation()
    simulation.update_capabilities(report(0, seq=6, instances=[]))
    start(simulation, "u1", gpus=4)
    assert free_after(simulation, report(0, seq=7, instances=[])) == 0


def test_a_restarted_agent_counts_from_one_and_its_old_self_is_dropped():
    simulation = Simulation()
    assert free_after(simulation, report(0, seq=99), report(2, seq=1, boot_id="second")) == 2
    assert free_after(simulation, report(0, seq=100)) == 2


def test_an_agent_is_believed_again_after_a_single_run_beside_it():
    simulation = Simulation()
    free_after(simulation, report(0, seq=5), report(1, seq=1, boot_id="once"))
    simulation.advance(29)
    assert free_after(simulation, report(3, seq=6)) == 3
    simulation.advance(1)
    assert free_after(simulation, report(3, seq=7)) == 1
    assert free_after(simulation, report(0, seq=6)) == 1


def test_without_sequence_keys_arrival_order_counts():
    assert free_after(Simulation(), report(3, seq=8), report(1), report(2)) == 2


def test_a_silent_host_goes_down_and_comes_back_but_a_declared_one_never_does():
    simulation = Simulation({"hosts": [host("declared")]})
    simulation.update_capabilities(report(0, seq=1))
    simulation.advance(89)
    assert simulation.get_host("h")["up"]
    simulation.advance(1)
    assert [entry["up"] for entry in simulation.list_hosts()] == [True, False]
    simulation.update_capabilities(report(0, seq=1))
    assert simulation.get_host("h")["up"]


def test_an_unknown_key_in_a_broadcast_is_a_warning_given_once(caplog):
    newer = report(1, children=[{"name": "nic", "speed": 100}])
    assert free_after(Simulation(), newer, newer) == 3
    assert caplog.text.count("unknown key children[0].speed") == 1


def test_a_restarted_worker_answers_at_once_and_correctly(world):
    killed = world.start_worker()
    world.broadcast(host("dead", gpus=8))
    for seq in (1, 2):
        world.wait(60)
        world.broadcast(report(1, seq=seq))
    call(killed, "select_destinations", request=ask("u1", gpus=1))
    world.wait(29)
    world.listening.clear()
    world.wait(30)

    restarted = world.start_worker()
    assert (is_up(restarted), is_up(restarted, "dead")) == (True, False)
    assert call(restarted, "explain", request=ask(gpus=1, count=9))["fits"] == {"default": 2}
    world.broadcast(report(0, seq=1))
    assert call(restarted, "get_host", name="h")["free"]["PGPU"] == 2


def test_silence_counts_only_while_listening(world):
    worker = world.start_worker()
    world.broadcast(report(0, seq=1))
    world.listening.clear()
    worker.stop_listening()
    world.wait(500)
    assert is_up(worker)
    world.listening.append(worker)
    world.wait(89)
    assert is_up(worker)
    world.wait(1)
    assert not is_up(worker)


def test_a_worker_that_wakes_from_a_freeze_reads_its_backlog_before_judging(world):
    worker = world.start_worker()
    world.broadcast(report(0, seq=1))
    world.now += 500
    assert is_up(worker)
    world.wait(1)
    assert is_up(worker)


def test_a_host_that_another_worker_still_hears_is_not_marked_down(world):
    hearing, unlucky = world.start_worker(), world.start_worker()
    for seq in range(1, 8):
        hearing.hear([report(0, seq=seq)], world.now)
        world.wait(30)
        assert is_up(unlucky)


def test_a_command_on_a_workers_ledger_does_not_judge_the_bus(world, connect):
    world.start_worker()
    world.broadcast(report(0, seq=1))
    assert connect(world.ledger).get_host("h")["up"]  # decades later, by the real clock


def test_a_lagging_worker_neither_rewinds_a_host_nor_recounts_it(world):
    quick, slow = world.start_worker(), world.start_worker()
    backlog = [report(0, seq=1), report(3, seq=2)]
    quick.hear(backlog, world.now)
    call(quick, "select_destinations", request=ask("u1", gpus=1))
    call(quick, "confirm", instance_uuid="u1")
    for late in backlog:
        slow.hear([late], world.now)
        assert call(quick, "get_host", name="h")["free"]["PGPU"] == 0


def test_every_report_of_a_batch_counts_and_a_bad_one_harms_no_other(world, caplog):
    worker = world.start_worker()
    counts = [host("h", capabilities={"gpus": count}) for count in (1, 3, 2)]
    world.broadcast(counts[0], host("bad", gpus=-1), "nonsense", *counts[1:])
    assert call(worker, "get_host", name="h")["providers"]["h"]["PGPU"]["capacity"] == 3
    assert (
        "report of 'bad': inventory.PGPU.total: must be greater than or equal to 0" in caplog.text
    )


def test_unchanged_reports_write_nothing_even_after_a_restart(world):
    tree = report(1, capabilities={"a": [1.0, {"b": None}]}, children=[host("n", gpus=1)])
    world.start_worker()
    world.broadcast(tree)
    world.listening.clear()
    world.start_worker()
    world.broadcast(tree, tree)
    with contextlib.closing(Ledger(world.ledger)) as ledger, ledger.session() as session:
        assert session.revision == 1


def test_a_late_report_is_dropped_by_a_worker_that_missed_its_successor(world):
    old = world.start_worker()
    world.broadcast(report(4, seq=6))
    world.broadcast(report(4, seq=8))
    world.start_worker()
    world.broadcast(report(0, seq=7))
    assert call(old, "get_host", name="h")["free"]["PGPU"] == 0


def test_a_publisher_with_a_seq_but_no_boot_id_is_ordered_and_may_still_restart():
    simulation = Simulation()
    eighth, first = (host("h", gpus=4, used={"PGPU": n}, seq=seq) for n, seq in [(3, 8), (0, 1)])
    assert free_after(simulation, eighth, first) == 1
    simulation.advance(30)
    assert free_after(simulation, first) == 4
    assert free_after(simulation, first | {"seq": 2, "used": {"PGPU": 1}}) == 3


def test_a_capability_that_only_python_finds_equal_has_changed():
    simulation = Simulation()
    free_after(simulation, *(report(0, capabilities={"ssd": value}) for value in (1, True)))
    assert simulation.get_host("h")["capabilities"]["ssd"] is True


def test_a_report_that_trips_over_a_defect_takes_no_other_with_it(world, monkeypatch, caplog):
    def with_a_defect(record, report, *rest):
        assert report.name != "poison"
        return accounting.with_broadcast(record, report, *rest)

    monkeypatch.setattr("scheduler._service.intake.with_broadcast", with_a_defect)
    worker = world.start_worker()
    world.broadcast(host("a"), host("poison"), host("b"))
    assert [entry["name"] for entry in worker.call({}, None, "list_hosts", {})] == ["a", "b"]
    assert "Dropping a report of poison" in caplog.text


def test_each_of_many_hosts_goes_down_at_its_own_time(world):
    worker, names = world.start_worker(), [f"h{number}" for number in range(5)]
    for name in names:
        world.broadcast(host(name))
        world.wait(20)
    world.broadcast(host("h1"))  # at 100 s, so it has until 190 s
    went_down = {}
    for second in range(100, 200):
        for name in names:
            if not is_up(worker, name):
                went_down.setdefault(name, second)
        world.wait(1)
    assert went_down == {"h0": 100, "h2": 130, "h3": 150, "h4": 170, "h1": 190}


def test_a_host_that_could_not_be_marked_down_is_not_forgotten(world):
    worker = world.start_worker()
    world.broadcast(host("h"))
    world.wait(89)
    execute(world.ledger, "ALTER TABLE hosts RENAME TO away")
    with pytest.raises(errors.Unavailable):
        world.wait(1)
    execute(world.ledger, "ALTER TABLE away RENAME TO hosts")
    assert not is_up(worker)


def test_only_one_worker_saves_a_contact_and_it_saves_them_all(world):
    first, second = world.start_worker(), world.start_worker()
    for seq in (1, 2):
        fleet = [host(f"h{number}", boot_id="b", seq=seq) for number in range(250)]
        world.now += 30
        first.hear(fleet, world.now)
        second.hear(fleet, world.now)
    world.now += 15
    first.run_periodic_tasks()
    refuse = "SELECT RAISE(ABORT, 'saved twice')"
    execute(world.ledger, f"CREATE TRIGGER once BEFORE INSERT ON contacts BEGIN {refuse}; END")
    second.run_periodic_tasks()
    assert {entry["report_age"] for entry in call(world.start_worker(), "list_hosts")} == {15}
