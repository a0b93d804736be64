import pytest

from flare_common.console.config import combine, read_assignments, read_toml
from flare_common.errors import FlareError
from flare_common.settings import Settings


@pytest.mark.parametrize("text", ["1kB", "1KB", "1 kB", " 1 kb ", "1000B", "0.001MB", "1000 bytes"])
def test_a_size_as_people_type_it(text):
    assert combine(Settings, {"uplink": text}).uplink == 1000


@pytest.mark.parametrize("text", ["30m", "30 min", "1800s", "0.5H", "30 Minutes"])
def test_a_duration_as_people_type_it(text):
    assert combine(Settings, {"every": text}).every == 1800


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"stepz": 4}, "Did you mean 'steps'"),
        ({"batchsize": 4}, "Did you mean 'batch_size'"),
        ({"steps": 0}, "steps cannot be 0: it should be greater than or equal to 1"),
        ({"steps": True}, "steps cannot be True"),
        ({"uplink": 128}, "with a unit"),
        ({"uplink": "1,000B"}, "with a unit"),
        ({"uplink": "4kbit"}, "with a unit"),
        ({"uplink": "4B"}, "smallest budget is 16B"),
        ({"every": 30}, "with a unit"),
        ({"lr": float("nan")}, "lr cannot be nan"),
        ({"batch_size": 4, "Batch-Size": 8}, "are one setting"),
    ],
)
def test_a_bad_setting_is_named(values, message):
    with pytest.raises(FlareError, match=message):
        combine(Settings, values)


ABSURD = {
    "lists": "[" * 3000 + "]" * 3000,
    "shallower lists": "[" * 300 + "]" * 300,
    "tables": "{a=" * 3000 + "1" + "}" * 3000,
    "dotted key": "{" + "a." * 200_000 + "a=1}",
    "quoted key": "{" + '"a" . ' * 100_000 + "a=1}",
    "digits": "9" * 5000,
    "hex": "0x" + "f" * 5000,
    "fewer digits": "9" * 400,
}


@pytest.mark.parametrize("key", ["steps", "uplink", "task.width"])
@pytest.mark.parametrize("text", ABSURD.values(), ids=ABSURD)
def test_an_absurd_value_is_refused_in_a_line(tmp_path, key, text):
    (path := tmp_path / "run.toml").write_text(f"{key} = {text}")
    for read in (lambda: read_toml(path), lambda: read_assignments([f"{key}={text}"])):
        with pytest.raises(FlareError, match=r"^.{,300} which no setting can be"):
            read()


def test_an_absurd_value_from_python_is_refused_in_a_line():
    deep, endless = [], {}
    for _ in range(3000):
        deep = [deep]
    endless["self"] = endless
    long, names = "9" * 5000, {"algorithm", "app", "init", "best", "label", "processor"}
    for value in (deep, endless, 10**5000, long, f"{long}B", f"{long[:15]}GB", f"{long[:15]}w"):
        for key in Settings.model_fields.keys() - (names if isinstance(value, str) else set()):
            with pytest.raises(FlareError, match=f"^{key}.{{,250}}$"):
                combine(Settings, {key: value})


def test_a_long_list_of_numbers_is_no_absurd_value():
    weights = read_assignments([f"task.weights={[0.5] * 5000}"])
    assert combine(Settings, weights).task == {"weights": [0.5] * 5000}


def test_a_file_from_windows_reads_like_a_clean_one(tmp_path):
    path = tmp_path / "run.toml"
    path.write_bytes(b'\xef\xbb\xbfBatch-Size = 8\r\nalgorithm = "FedAvg "\r\n[task]\r\nA = 1\r\n')
    settings = combine(Settings, read_toml(path))
    assert (settings.batch_size, settings.algorithm, settings.task) == (8, "fedavg", {"A": 1})


def test_later_layers_win_key_by_key():
    flags = read_assignments(["steps = 2", "task.b=x y", "task.c=True", "lr=1e-3"])
    settings = combine(Settings, {"steps": 8, "seed": 3, "task": {"a": 1}}, flags, {"seed": None})
    assert (settings.steps, settings.seed, settings.lr) == (2, 3, 0.001)
    assert settings.task == {"a": 1, "b": "x y", "c": True}


@pytest.mark.parametrize(("weights", "uplink"), [(582_026, 128), (36_356_525, 2909)])
def test_the_default_budget_follows_the_model(weights, uplink):
    settings = Settings().for_model(weights, 8)
    assert (settings.uplink, settings.downlink) == (uplink, 2 * uplink)


def test_settings_survive_being_stored():
    settings = Settings(uplink="1KiB", every="1.5s", init="a.pt", task={"a": [1]})
    assert Settings.model_validate_json(settings.model_dump_json()) == settings
