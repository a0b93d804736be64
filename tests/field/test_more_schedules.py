import pytest

from tests.system.test_schedules import check_a_hundred


@pytest.mark.parametrize("first_seed", range(100, 1000, 100))
def test_work_counts_once_and_what_is_published_is_true(first_seed, tmp_path):
    check_a_hundred(first_seed, tmp_path)
