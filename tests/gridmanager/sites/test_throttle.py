from glidein.status import Cause, StatusUpdate
from gridmanager.sites.throttle import SubmitThrottle


def test_one_outage_is_one_pause_however_its_news_is_spread():
    throttle, vanished = SubmitThrottle(), [StatusUpdate(tag="t", state="gone", cause=Cause.VANISHED)] * 3
    for report in range(30):
        throttle.learn(vanished, 0, now=100 + report / 100)
    assert throttle.until == 100.5
    throttle.learn(vanished, 0, now=101)
    assert throttle.until == 102
