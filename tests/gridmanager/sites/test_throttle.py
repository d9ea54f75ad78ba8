from gahp.messages import Cause, News
from gridmanager.sites.throttle import Pace


def test_one_outage_is_one_pause_however_its_news_is_spread():
    pace, vanished = Pace(), [News(tag="t", state="gone", cause=Cause.VANISHED)] * 3
    for report in range(30):
        pace.learn(vanished, 0, now=100 + report / 100)
    assert pace.until == 100.5
    pace.learn(vanished, 0, now=101)
    assert pace.until == 102
