"""The loop of `FlareStrategy.start`: the server runs, and calls a method at each of its turns."""

from collections.abc import Callable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from flare_common.flower.app_terms import read_config, write_config
from flare_server.flower.fleet_grid import FleetGrid
from flare_server.flower.results import History
from flare_server.flower.steering import Steering

ShouldStop = Callable[[int, Result], bool]
METHODS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")


def overridden(strategy: Strategy, base: type) -> set[str]:
    own = {name: getattr(getattr(strategy, name), "__func__", None) for name in METHODS}
    return {name for name, function in own.items() if function is not getattr(base, name)}


def drive(
    strategy: Strategy,
    overrides: set[str],
    steering: Steering,
    grid: Grid | None,
    train_config: dict[str, Any],
    evaluate_config: dict[str, Any],
    history: History,
    should_stop: ShouldStop | None,
) -> None:
    run, nodes, result = steering.run, FleetGrid(steering, grid), history.result
    evaluating = ConfigRecord(evaluate_config)
    # Whole arrays cost a pass over the model, so they are built only for the user's code.
    arrays = steering.arrays if overrides else ArrayRecord
    # Each round starts from the config that the last one left, so that neither a second attempt
    # nor a restart repeats or forgets a decay.
    left = run.journal.facts.train_configs
    if left.get("given") != (given := write_config(steering.terms.train_config | train_config)):
        left.clear()
        left["given"] = given
    while turn := steering.server.next_turn():
        poll, done = turn.poll, turn.poll.round
        match turn.step, poll.job:
            case "configure", "train":
                config = ConfigRecord(read_config(left.get(str(done), given)))
                messages = list(strategy.configure_train(done + 1, arrays(), config, nodes))
                poll.inspected = "aggregate_train" in overrides
                if "configure_train" in overrides:  # Otherwise a latecomer may still join in.
                    steering.address(poll, messages)
                    left.pop(str(done - 1), None)
                    left[str(done + 1)] = write_config(dict(config))
            case "aggregate", "train":
                returned, metrics = strategy.aggregate_train(done + 1, steering.replies(poll))
                steering.keep("train", ())  # Acts only if the override has passed nothing on.
                if returned is not None:
                    steering.check(returned)
                if metrics is not None:
                    result.train_metrics_clientapp[done + 1] = metrics
            case "configure", "validate":
                messages = list(strategy.configure_evaluate(done, arrays(), evaluating, nodes))
                if "configure_evaluate" in overrides:
                    steering.address(poll, messages)
            case "aggregate", "validate":
                scores = strategy.aggregate_evaluate(done, steering.replies(poll)) or MetricRecord()
                poll.metrics = {k: v for k, v in scores.items() if not isinstance(v, list)}
                if scores:
                    result.evaluate_metrics_clientapp[done] = scores
            case "reported", _ if should_stop:
                result.arrays = steering.arrays_of(run.model.loaded())
                if should_stop(done, history.so_far()):
                    run.end()
    result.arrays = steering.arrays_of(run.model.loaded())
