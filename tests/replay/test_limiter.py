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


def test_a_forgiven_learner_owes_the_earnings_of_64_steps_at_most():
    limiter = RateLimiter(1000, warm_up=100, inserted=5100, sampled=7)
    limiter.forgive()
    limiter.sampled += 500
    limiter.forgive()
    assert limiter.owed == 63_500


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
