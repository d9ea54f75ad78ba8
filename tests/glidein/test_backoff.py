from glidein.backoff import backoff


def test_it_doubles_up_to_its_limit_however_many_failures_there_were():
    assert [backoff(failures, 0.5, 3) for failures in (0, 1, 2, 3, 10**9)] == [0.5, 1, 2, 3, 3]
    assert backoff(2, 4, 60, factor=1.5) == 9
