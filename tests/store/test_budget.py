import pytest

from lampwork.store.budget import LONGEST_WAIT_SECONDS, TOTAL_SECONDS, Budget


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.mark.parametrize(("seconds", "answered", "charged"), [(0.01, True, 0), (0.01, False, 0.01), (0.3, True, 0.3)])
def test_only_a_prompt_answer_is_free(clock, seconds, answered, charged):
    budget = Budget(clock)
    for _ in range(3):
        with budget.wait() as wait:
            clock.now += seconds
            wait.answered = answered
        clock.now += 10
    assert budget.spent == pytest.approx(3 * charged)


def test_waits_add_up_to_the_total(clock):
    budget, start = Budget(clock), clock.now
    for _ in range(10):
        with budget.wait() as wait:
            clock.now += wait.allowed
    assert clock.now - start == pytest.approx(TOTAL_SECONDS)


def test_waits_that_overlap_count_once_and_stay_within_the_total(clock):
    budget = Budget(clock)
    with budget.wait():
        clock.now += 0.9
        with budget.wait() as second:
            assert second.allowed == pytest.approx(TOTAL_SECONDS - 0.9)
            clock.now += 0.05
        clock.now += 0.05
    assert budget.spent == pytest.approx(1.0)


def test_a_process_that_was_suspended_can_still_use_redis(clock):
    budget = Budget(clock)
    with budget.wait():
        clock.now += 3600
    assert budget.spent == pytest.approx(LONGEST_WAIT_SECONDS)
