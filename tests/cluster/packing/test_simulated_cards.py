"""Seeded properties of packing, on simulated cards under the real dispatcher and planner."""

import random
from dataclasses import replace

import pytest

from tests.cluster.packing.simulated_cards import DIVERGED, GB, OUT_OF_MEMORY, Simulation, World
from tuner.core.decisions import Outcome
from tuner.core.states import Cause, SearchState, TrialState

CURVES = {
    "full at once": lambda trials: 1,
    "worse when shared": lambda trials: trials**-0.2,
    "full at 2": lambda trials: min(trials, 2),
    "full at 5": lambda trials: min(trials, 5),
    "never full": lambda trials: trials,
    "ever less": lambda trials: trials / (1 + 0.15 * (trials - 1)),
    "peak at 3": lambda trials: min(trials, 9 / trials),
    "peak at 6": lambda trials: min(trials, 6 * (6 / trials) ** 0.7),
}
WORKLOADS = {
    "short trials": ({"seconds": 5, "step": 1}, 240),
    "unlike trials": ({"seconds": 10, "spread": 0.5, "noise": 0.2, "step": 2}, 600),
    "long trials": ({"seconds": 1000, "spread": 0.5, "noise": 0.2, "step": 4}, 1200),
}


def share_of_best(folder, curve, workload, seed):
    """The best fixed packing has its curve's highest throughput from the moment at which a worker can have started."""
    changes, seconds = WORKLOADS[workload]
    world = World(CURVES[curve], **changes)
    search = Simulation(folder, world, seed).run(seconds)
    return search.work / (search.best * (seconds - world.start_seconds))


def has_only_whole_trials(search):
    return all(trial.state is TrialState.COMPLETED for trial in search.state.all_trials())


@pytest.mark.slow
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize(("seed", "curve"), list(enumerate(CURVES)))
def test_it_reaches_nine_tenths_of_the_best_fixed_packing(tmp_path, curve, workload, seed):
    assert share_of_best(tmp_path, curve, workload, seed) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"setup": 4, "seconds": 2}, {"is_silent": True, "seconds": 3}])
def test_it_does_so_for_trials_that_are_mostly_setup_or_report_only_their_result(tmp_path, changes):
    world = World(CURVES["full at 2"], **changes)
    best = max(Simulation(tmp_path, world, fixed=trials).run(100).work / 95 for trials in (2, 4, 8))
    assert Simulation(tmp_path, world).run(400).work / 395 >= 0.9 * best


def test_it_grows_within_seconds_and_closes_no_worker_to_do_so(tmp_path):
    search = Simulation(tmp_path, World(CURVES["never full"])).run(22)
    assert [change.trials for change in search.state.packings] == [1, 2, 4, 8, 16]
    assert (search.most_trials(), search.started) == (16, 16)
    assert search.state.packings[-1].gains["8"] == pytest.approx(8, rel=0.15)


def test_a_model_that_keeps_the_card_busy_ends_up_alone_and_a_long_trial_pauses_for_that(tmp_path):
    search = Simulation(tmp_path, World(CURVES["worse when shared"], seconds=500)).run(70)
    assert (search.most_trials(), search.most_trials(since=55), search.started) == (2, 1, 2)
    assert [trial.cause for trial in search.state.all_trials()] == [None, Cause.MADE_WAY]


def test_a_long_first_trial_that_shows_no_memory_is_joined(tmp_path):
    assert Simulation(tmp_path, World(seconds=500, memory=lambda *_: 0)).run(20).most_trials() > 1


@pytest.mark.parametrize("knows_peaks", [True, False])
def test_code_that_takes_most_of_the_memory_stays_alone(tmp_path, knows_peaks):
    search = Simulation(tmp_path, World(memory=lambda *_: 60 * GB, knows_peaks=knows_peaks)).run(30)
    assert search.started == 1 and "memory" in search.state.packings[-1].reason


@pytest.mark.parametrize(
    ("changes", "blocks", "most", "words"),
    [
        ({"nodes": {"node": {"CPU": 3, "GPU": 1}}}, {}, 3, "cores"),
        ({"host": 10 * GB}, {}, 3, "host's memory"),
        ({"memory": lambda *_: 20 * GB}, {}, 3, "card's memory"),
        ({"memory": lambda *_: 20 * GB, "knows_peaks": False}, {}, 3, "card's memory"),
        ({"memory": lambda *_: 10 * GB, "neighbour": lambda now: 45 * GB}, {}, 2, "card's memory"),
        ({"has_nvml": False}, {}, 1, "NVML"),
        ({"is_exclusive": True}, {}, 1, "could not start"),
        ({}, {"search": {"concurrency": 3}}, 3, "search.concurrency"),
        ({}, {"search": {"trial_timeout": "1 h"}}, 1, "search.trial_timeout"),
        ({}, {"objective": {"subject_to": "latency < 5"}}, 1, "latency"),
    ],
)
def test_each_bound_holds_and_is_named(tmp_path, changes, blocks, most, words):
    search = Simulation(tmp_path, World(CURVES["never full"], **changes), **blocks).run(25)
    assert search.most_trials() == search.state.packings[-1].trials == most
    assert words in search.state.packings[-1].reason
    assert not search.out_of_memory and not search.nodes.note_startup_error.called


@pytest.mark.slow
def test_a_model_based_search_of_few_trials_runs_few_at_once(tmp_path):
    search = Simulation(tmp_path, World(CURVES["never full"], seconds=20), search={"method": "auto", "trials": 12})
    assert search.run(200).most_trials() == 4


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_memory_is_predicted_for_each_config(tmp_path, seed):
    world = World(CURVES["never full"], memory=lambda config, _: (1 + 4 * config["width"]) * GB)
    search = Simulation(tmp_path, world, seed).run(150)
    assert not search.out_of_memory
    assert search.work / 145 > 2.2  # where a fixed packing could be no more than two


def test_a_neighbour_that_comes_and_goes_is_left_its_memory(tmp_path):
    def neighbour(now):
        return 40 * GB if now > 30 and now % 20 < 10 else 0

    search = Simulation(tmp_path, World(CURVES["never full"], memory=lambda *_: 10 * GB, neighbour=neighbour)).run(60)
    assert search.most_trials() == 6
    search.shortfall = 0
    assert search.run(60).shortfall <= 0 and search.usual_trials(since=60) == 3


def test_the_trial_that_took_too_much_yields(tmp_path):
    greedy = []

    def memory(config, fraction):
        if search.now > 30 and not greedy and fraction < 0.5:
            greedy.append(config)
        return 47 * GB if config in greedy else 10 * GB

    search = Simulation(
        tmp_path, World(seconds=40, memory=memory, nodes={"node": {"CPU": 4, "GPU": 1}}), search={"trials": 6}
    )
    search.run(400)
    paused = {search.state.config(search.state.trial(number))["lr"] for number in search.paused}
    assert paused == {greedy[0]["lr"]} and has_only_whole_trials(search) and not search.out_of_memory


def test_a_lack_of_memory_counts_against_a_config_only_when_it_is_alone(tmp_path):
    def memory(config, fraction):
        is_late = fraction > 0.5
        return GB * (90 if config["lr"] > 0.07 and is_late else 78 if config["lr"] > 0.04 and is_late else 5)

    search = Simulation(tmp_path, World(memory=memory), search={"trials": 40}).run(1000)
    rates = {trial.number: search.state.config(trial)["lr"] for trial in search.state.all_trials()}
    failed = {trial.number for trial in search.state.all_trials() if trial.state is not TrialState.COMPLETED}
    assert failed == {number for number, rate in rates.items() if rate > 0.07} != set()
    assert failed == {number for number, workers in search.out_of_memory if workers == 1}
    assert {number for number, _ in search.out_of_memory} > failed


def spikes(size):
    return lambda config, fraction: GB * (size if config["lr"] > 0.02 and fraction > 0.5 else 5)


def retries_of(search):
    return sum(len(trial.attempts) - 1 for trial in search.state.all_trials())


@pytest.mark.parametrize(
    ("lack", "is_function"),
    [
        (Outcome(TrialState.FAILED, "ValueError: no", Cause.EXCEPTION, "RuntimeError: CUDA out of memory"), False),
        (replace(DIVERGED, lacked_memory=True), False),
        (Outcome(TrialState.FAILED, "exit code 1", Cause.EXCEPTION), True),
        (DIVERGED, True),
    ],
)
def test_a_lack_of_memory_changes_no_result_however_the_code_ends_on_it(tmp_path, lack, is_function):
    world = World(memory=spikes(78), lack=lack)
    search = Simulation(tmp_path, world, is_function=is_function, search={"trials": 16}).run(300)
    assert search.out_of_memory and has_only_whole_trials(search)
    assert all(seen.score is not None for trial in search.state.all_trials() for seen in trial.current.evaluations)


@pytest.mark.parametrize(("is_function", "retries"), [(False, [0]), (True, [1, 2])])
def test_real_divergence_is_doubted_at_most_until_it_has_come_alone(tmp_path, is_function, retries):
    world = World(diverges=lambda config: search.now > 15 and config["lr"] > 0.02)
    search = Simulation(tmp_path, world, is_function=is_function, search={"trials": 40, "concurrency": 2})
    search.run(300)
    diverged = [trial for trial in search.state.all_trials() if trial.state is TrialState.DIVERGED]
    assert len(diverged) > 4 and retries_of(search) in retries
    assert all(trial.current.evaluations[-1].score is None for trial in diverged)


@pytest.mark.slow
@pytest.mark.parametrize("touches", ["trial", "never"])
def test_a_card_is_never_empty_for_a_worker_that_is_starting(tmp_path, touches):
    def memory(config, fraction):
        return GB * (70 if fraction > 0.5 and (len(search.state.trials) == 1 or config["lr"] > 0.03) else 8)

    world = World(CURVES["never full"], memory=memory, touches=touches, start_seconds=20)
    search = Simulation(tmp_path, world, search={"trials": 24})
    search.run(500)
    busy = [bool(trials) for _, trials in search.history]
    assert has_only_whole_trials(search) and busy[busy.index(True) :].count(False) * world.step <= 2
    assert search.started <= 8


def test_a_trial_that_fails_beside_workers_that_hold_nothing_was_alone(tmp_path):
    lack = replace(OUT_OF_MEMORY, may_be_workers_fault=False)
    world = World(memory=lambda _, fraction: GB * (90 if fraction > 0.5 else 8), touches="never", lack=lack)
    search = Simulation(tmp_path, world).run(10)
    assert search.started > 1 and search.state.trial(0).state is TrialState.FAILED and not retries_of(search)
    assert not any("failed" in change.reason for change in search.state.packings)


def test_a_config_that_fails_alone_too_does_not_lower_the_limit(tmp_path):
    def memory(config, fraction):
        is_greedy = len(search.state.trials) > 6 and config["lr"] == search.state.config(search.state.trial(6))["lr"]
        return GB * (90 if is_greedy and fraction > 0.5 else 5)

    search = Simulation(tmp_path, World(memory=memory, touches="never"))
    while not any("failed" in change.reason for change in search.state.packings):
        assert search.run(0.5).now < 100
    while not search.state.counts[TrialState.FAILED]:
        assert search.run(0.5).now < 60
    assert "failed" not in search.run(0.5).state.packings[-1].reason


@pytest.mark.parametrize("seed", range(4))
def test_noise_does_not_pack_a_model_that_fills_the_card(tmp_path, seed):
    assert Simulation(tmp_path, World(CURVES["full at once"], seconds=3, noise=0.25), seed).run(40).most_trials() <= 2


@pytest.mark.parametrize("curve", ["never full", "full at once"])
def test_a_trial_costs_the_same_just_after_the_number_has_risen(tmp_path, curve):
    search = Simulation(tmp_path, World(CURVES[curve], seconds=2, noise=0), search={"trials": 30}).run(100)
    assert [trial.spent("seconds") for trial in search.state.all_trials()] == pytest.approx([2] * 30, rel=0.15)


def test_a_final_evaluation_that_lacks_memory_beside_others_runs_again_alone(tmp_path):
    search = Simulation(tmp_path, World(final_memory=78 * GB), search={"trials": 8}, loop={"final": "all"}).run(300)
    assert search.out_of_memory and has_only_whole_trials(search)
    assert [trial.current.final.error for trial in search.state.all_trials()] == [None] * 8


def test_time_lost_to_sharing_is_no_cost(tmp_path):
    search = Simulation(tmp_path, World(CURVES["ever less"], spread=0.3)).run(50)
    late = [trial for trial in search.state.all_trials()[10:] if trial.state is TrialState.COMPLETED]
    alone = sum(search.seconds_of(trial.number) for trial in late)
    assert sum(trial.current.at.seconds for trial in late) > 2 * alone
    assert sum(trial.spent("seconds") for trial in late) == pytest.approx(alone, rel=0.2)


def test_free_cards_come_before_guests_and_each_gets_its_part(tmp_path):
    nodes = {"a": {"CPU": 16, "GPU": 2}, "b": {"CPU": 2, "GPU": 1}}
    search = Simulation(tmp_path, World(CURVES["never full"], nodes=nodes), search={"concurrency": 3}).run(20)
    assert list(search.history[-1][1].values()) == [1, 1, 1]
    search = Simulation(tmp_path, World(CURVES["never full"], nodes=nodes)).run(25)
    assert search.history[-1][1] == {"a/0": 8, "a/1": 8, "b/0": 2}


def test_a_trial_that_waits_for_memory_is_paused_when_the_search_stops(tmp_path):
    search = Simulation(tmp_path, World(seconds=100, memory=lambda config, _: 9 * config["width"] * GB))
    while len(search.planner.status().running) == sum(bool(worker.attempt) for worker in search.workers.values()):
        assert search.run(0.5).now < 300
    search.planner.halt(SearchState.INTERRUPTED, "interrupted")
    assert not search.run(2).planner.has_work()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_every_trial_ends_whole_whatever_is_killed_or_runs_out_of_memory(tmp_path, seed):
    chance = random.Random(seed)

    def memory(config, fraction):
        return GB * (70 if config["lr"] > 0.05 and fraction > 0.5 else 2 * config["width"])

    nodes = {name: {"CPU": chance.choice([2, 4, 8]), "GPU": chance.choice([1, 2])} for name in "ab"}
    curve = chance.choice(list(CURVES.values()))
    world = World(curve, spread=0.5, memory=memory, nodes=nodes, knows_peaks=chance.random() < 0.7)
    concurrency = chance.choice([3, 7, None])
    search = Simulation(tmp_path, world, seed, search={"trials": 60, "concurrency": concurrency})
    for _ in range(4):
        if started := [key for key, worker in search.run(10).workers.items() if worker.has_started]:
            search.kill(chance.choice(started))
    if seed % 2:
        del search.pool.nodes["b"]
        for key in [key for key, worker in search.workers.items() if worker.card.startswith("b/")]:
            search.kill(key, "the node has died")
    search.run(1500)
    assert len(search.state.trials) == 60 and has_only_whole_trials(search)
    assert max(sum(trials.values()) for _, trials in search.history) <= (concurrency or 16)
