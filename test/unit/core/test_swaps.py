"""Two workers that migrate streams to each other."""

from baton.core.handoff.protocol import Want
from baton.core.messages import Bootstrap, Suspend
from unit.core.rig import Rig, prompt


def test_a_suspended_stream_gives_way_to_the_one_that_its_target_may_be_holding_blocks_for():
    rig = Rig(blocks=6)
    rig.submit(0, prompt(0, 16), 8)
    rig.step()
    rig.handle(Suspend(0, 0, room=7))
    rig.run()
    assert len(rig.scheduler.queues.held) == 1
    rig.submit(1, prompt(1, 16), 8, source=Bootstrap("peer", 1, 8, is_direct=True, is_migration=True))
    rig.connect()
    assert [want.room for want in rig.sent(Want)] == [8] and not rig.scheduler.queues.held
