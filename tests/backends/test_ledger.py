from backends.batch.attempts import AttemptStage
from backends.batch.ledger import Ledger
from backends.runner.statefile import TICKET, StateFile


async def test_a_state_file_is_missing_only_if_it_was_asked_for_after_the_grace():
    """A slow answer tells what a lagging file system showed long ago."""
    ledger, unseen = Ledger(None, grace=90), {"tag": StateFile.parse("?")}
    ledger.now = lambda: 1000
    attempt = ledger.add("tag", AttemptStage.PLACED)
    ledger.observe({"tag": TICKET}, asked=1000)
    ledger.observe(unseen, asked=1000)
    ledger.now = lambda: 1200
    ledger.observe(unseen, asked=1010)
    assert attempt.state_file == TICKET
    ledger.observe(unseen, asked=1100)
    assert attempt.state_file.state == "unreadable"
