import json
import random
from statistics import mean

import pytest

from flare_server.status.history import MOST_CURVES, MOST_POINTS, TRAIN_LOSS, Curve, History, Point
from rigs.made_up_run import BEGAN, append, record


def read(folder, **options):
    history = History(folder)
    history.refresh(**options)
    return history


def figures(history):
    curves = {name: curve.points() for name, curve in history.curves.items()}
    return history.last, history.up_bytes, history.seconds, history.unreadable, curves


@pytest.mark.parametrize("seed", range(5))
def test_following_a_file_through_partial_writes_and_rewrites_equals_reading_it_once(
    tmp_path, seed
):
    draw, path, lines = random.Random(seed), tmp_path / "metrics.jsonl", []
    follower = History(tmp_path)
    for _ in range(40):
        if draw.random() < 0.3:
            del lines[draw.randint(0, len(lines)) :]
        for _ in range(draw.randrange(20)):
            lines.append(json.dumps(record(len(lines) + 1, up_bytes=draw.randrange(10**6))) + "\n")
        path.write_text("".join(lines) + '{"round": 9'[: draw.randrange(12)])
        follower.refresh()
        assert figures(follower) == figures(read(tmp_path))
        assert follower.up_bytes == sum(json.loads(line)["up_bytes"] for line in lines)


def test_old_lines_are_not_read_again(tmp_path):
    append(tmp_path, map(record, range(1, 4)))
    history = read(tmp_path)
    with (tmp_path / "metrics.jsonl").open("r+b") as file:
        file.write(b"spoilt")
    append(tmp_path, [record(4)])
    history.refresh()
    assert (history.up_bytes, history.unreadable) == (800, 0)


@pytest.mark.parametrize("line", [b"\0\0", b"\xff", b"[]", b"{}", b'{"round": "x"}'])
def test_a_damaged_line_is_counted_and_passed_over(tmp_path, line):
    (tmp_path / "metrics.jsonl").write_bytes(line + b"\n")
    append(tmp_path, [record(2)])
    history = read(tmp_path)
    assert (history.unreadable, history.up_bytes) == (1, 200)


def test_the_gap_of_a_resumed_run_is_not_running_time(tmp_path):
    append(tmp_path, [record(1), record(2), record(3, time=BEGAN + 9000)])
    assert read(tmp_path).seconds == 9001
    assert read(tmp_path, resumed_after={2}).seconds == 4
    assert read(tmp_path, resumed_after={2}, every=60).seconds == 63


def test_a_slow_first_round_does_not_set_the_pace(tmp_path):
    append(tmp_path, [record(1, time=BEGAN - 100), record(2), record(3)])
    assert read(tmp_path, resumed_after={0}).pace == 2


@pytest.mark.parametrize("count", [1, 399, 400, 401, 5003])
def test_each_point_of_a_long_curve_is_the_mean_of_its_stretch(count):
    draw = random.Random(count)
    values = [draw.random() for _ in range(count)]
    first, *rest = (Point(round, 0, 0, value) for round, value in enumerate(values, start=1))
    curve = Curve(first)
    for point in rest:
        curve.add(point)
    points = curve.points()
    assert min(count, MOST_POINTS // 2) <= len(points) <= MOST_POINTS
    assert (points[-1].round, curve.latest.value) == (count, values[-1])
    for start, point in zip([0, *(p.round for p in points)], points, strict=False):
        assert point.value == pytest.approx(mean(values[start : point.round]))


def test_devices_cannot_grow_the_curves_without_end(tmp_path):
    append(tmp_path, (record(n, metrics={f"m{n}": 1, "nan": None}) for n in range(1, 300)))
    curves = read(tmp_path).curves
    assert len(curves) == MOST_CURVES and TRAIN_LOSS in curves and "nan" not in curves
