"""Control connections: the real Link over a wire that delays, repeats, reorders and loses."""

from baton.core.handoff.events import Cause, LinkDown, LinkUp, Received
from baton.core.handoff.protocol import HEARTBEATS_PER_TIMEOUT, Ask, Link, ProtocolError
from simulation.scenario import PEER_TIMEOUT


def dial(world, node, effect):
    world.clock.after(world.rng.choice([0.3, 0.3, 8]), node.run, _connect, world, node, effect)


def _connect(world, node, effect):
    peer = world.nodes[effect.port]
    if not peer.is_alive or peer.is_frozen:
        down = LinkDown(effect.link, Cause.UNREACHABLE, "no answer")
        world.clock.after(PEER_TIMEOUT if peer.is_alive else 1, node.post, down)
        return
    near = End(world, node, effect.link, peer, incoming=False)
    far = End(world, peer, f"from {node.incarnation}/{effect.link}", node, incoming=True)
    near.other, far.other = far, near


class End:
    """One worker's end of a connection."""

    def __init__(self, world, node, name, peer, incoming):
        self.node, self.peer, self.other = node, peer, None
        self.is_open = True
        self._world = world
        self._name = name
        self._link = Link(node.incarnation, peer.incarnation)
        self._last_arrival = 0.0
        node.ends[name] = self
        self.is_trusted = world.rng.random() < 0.8
        node.post(LinkUp(name, incoming, _draft_of(node) == _draft_of(peer), self.is_trusted))
        self._beat_later()

    def send(self, message):
        assert self.is_trusted or not isinstance(message, Ask), "an untrusted peer was asked for its cache"
        if self.is_open:
            self._transmit(self._link.seal(message))

    def fail(self, detail):
        if self.is_open:
            self.close()
            self.node.post(LinkDown(self._name, Cause.PEER_LOST, detail))

    def close(self):
        """The other end may never be told, and must then notice the silence."""
        self.is_open = False
        if self._world.rng.random() < 0.6:
            self._deliver(self.other.fail, "the peer closed the connection")

    def _transmit(self, envelope):
        world = self._world
        fault = world.faults.on_message()
        if fault == "stalled":
            self._last_arrival = world.clock.now + world.rng.random() * 1.5 * PEER_TIMEOUT
        if fault in ("overtaken", "duplicated"):
            world.clock.after(world.rng.random() * 20, self.peer.run, self.other._receive, envelope)
        if fault not in ("overtaken", "dropped"):
            self._deliver(self.other._receive, envelope)

    def _deliver(self, call, argument):
        clock = self._world.clock
        self._last_arrival = max(self._last_arrival, clock.now + self._world.rng.random())
        clock.at(self._last_arrival, self.peer.run, call, argument)

    def _receive(self, envelope):
        if not self.is_open:
            return
        try:
            message = self._link.open(envelope)
        except ProtocolError as error:
            self._break(error)
            return
        if message is not None:
            self.node.post(Received(self._name, message))

    def _beat_later(self):
        self._world.clock.after(PEER_TIMEOUT / HEARTBEATS_PER_TIMEOUT, self.node.run, self._beat)

    def _beat(self):
        if not self.is_open:
            return
        try:
            self._transmit(self._link.tick())
        except ProtocolError as error:
            self._break(error)
        self._beat_later()

    def _break(self, error):
        assert not self._world.scenario.is_calm, f"a link broke with no fault: {error}"
        self._world.seen[f"link: {error}"] += 1
        self.fail(str(error))


def _draft_of(node):
    return [field.name for field in node.ranks[0].layout.groups[0].fields[1:]]
