import pytest

from rlpipe.replay.limiter import RateLimiter


@pytest.mark.parametrize(
    ("inserted", "sampled", "may_sample"),
    [(0, 0, False), (100, 0, False), (101, 0, True), (110, 39, True), (110, 40, False), (110, 64, False)],
)
def test_each_step_past_the_warm_up_earns_samples(inserted, sampled, may_sample):
    limiter = RateLimiter(4, warm_up=100, inserted=inserted, sampled=sampled)
    assert limiter.may_sample == may_sample


@pytest.mark.parametrize(("inserted", "sampled", "may_sample"), [(99, 0, False), (100, 0, True), (100, 10**9, True)])
def test_without_a_ratio_only_the_warm_up_holds_anything_back(inserted, sampled, may_sample):
    limiter = RateLimiter(None, warm_up=100, inserted=inserted, sampled=sampled)
    assert limiter.may_sample == may_sample


def test_a_fragments_spare_credit_lasts_until_the_next_one_and_only_that_of_64_steps_longer():
    limiter = RateLimiter(1, warm_up=100, max_samples_per_insert=10)
    limiter.count(1100, 0)
    limiter.count(1100, 1500)
    assert (limiter.spare, limiter.owed) == (8500, -500)
    limiter.count(2100, 1500)
    assert (limiter.spare, limiter.owed) == (10_640, 500)


@pytest.mark.parametrize(
    ("sampled", "may_sample", "fragments_first"),
    [(39, True, False), (40, True, True), (99, True, True), (100, False, True)],
)
def test_between_the_two_ratios_the_learner_trains_only_if_no_fragment_is_ready(sampled, may_sample, fragments_first):
    limiter = RateLimiter(4, warm_up=100, max_samples_per_insert=10)
    limiter.count(110, sampled)
    assert (limiter.may_sample, limiter.fragments_first) == (may_sample, fragments_first)


@pytest.mark.parametrize(("ratio", "fragment", "batch"), [(0.1, 7, 512), (0.78, 50, 512), (4, 1000, 32), (64, 1, 1)])
def test_the_count_is_never_off_by_more_than_a_fragment_or_a_batch(ratio, fragment, batch):
    limiter = RateLimiter(ratio, warm_up=100, inserted=100)
    for _ in range(5000):
        if limiter.may_sample:
            limiter.sampled += batch
        else:
            limiter.inserted += fragment
        assert -batch <= ratio * (limiter.inserted - 100) - limiter.sampled <= ratio * fragment
    assert limiter.sampled > 0


def test_a_resumed_learner_has_its_saved_credit_and_no_spare_credit_from_before():
    limiter = RateLimiter(4, warm_up=100, max_samples_per_insert=1000)
    limiter.restore(20_100, owed=30)
    assert (limiter.owed, limiter.spare) == (30, 0)
    limiter.count(20_110, limiter.sampled)
    assert (limiter.owed, limiter.spare) == (70, 10_000)
