"""An observer with no engine behind it, and a clock that the test sets."""

from types import SimpleNamespace

from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from baton.core.messages import (
    Activity,
    Counters,
    Finish,
    FinishReason,
    Hit,
    Load,
    Output,
    Period,
    PromptReport,
    SamplingParams,
    Source,
    Submit,
    Transfer,
)
from baton.engine.messages import Observations, Update
from baton.server.observe.metrics import Metrics
from baton.server.observe.observer import Observer, ObserverOptions
from baton.server.observe.record import Origin
from baton.utils.modes import Mode

TRANSFER = Transfer(tokens=6, size_bytes=2**21, alloc_s=0.125, bootstrap_s=0.25, latency_s=0.5)
TIMELINE = (
    Period(Activity.QUEUE, -0.25, 0, on_peer=True),
    Period(Activity.WAIT_FOR_BLOCKS, 0, 0.125),
    Period(Activity.PREFILL, 0, 0.5, on_peer=True),
    Period(Activity.TRANSFER, 0.25, 0.75),
    Period(Activity.FIRST_TOKEN, 0.75, 1),
)
REPORT = PromptReport((Hit(Source.DEVICE, 4),), queue_s=0.125, transfer=TRANSFER, timeline=TIMELINE)
ROUTED = replace(REPORT, timeline=tuple(replace(p, worker="http://p" if p.on_peer else "http://d") for p in TIMELINE))
SUBMIT = Submit(7, [31337] * 10, SamplingParams())
LENGTH = Finish(FinishReason.LENGTH)


class Watched:
    def __init__(self, clock, engine_type="decode", **options):
        self.clock = clock
        self.backend = SimpleNamespace(loads=[Load()])
        self.metrics = Metrics("tiny", Mode(engine_type), self.backend)
        self.observer = Observer(self.metrics, ObserverOptions(**options))
        self.delivered = []

    def open(self, request=SUBMIT, **origin):
        return self.observer.watch(request, Origin(**origin), self.delivered.append)

    def serve(self, request=SUBMIT, finish=LENGTH, report=REPORT, **origin):
        """The first token comes after a second, another half a second later, and two more after one more."""
        sink = self.open(request, **origin)
        self.clock.now_s += 1
        sink(Output(7, 0, (1,), report=report))
        self.clock.now_s += 0.5
        sink(Output(7, 0, (2,)))
        self.clock.now_s += 1
        sink(Output(7, 0, (3, 4), finish=finish))

    def update(self, load=None, transfers=(), **counters):
        self.backend.loads = [load or Load()]
        self.observer.observe_engine(
            Update(self.backend.loads, [Counters(**counters)], [Observations(transfers=list(transfers))])
        )

    def families(self):
        return list(text_string_to_metric_families(self.metrics.render().decode()))

    def samples(self):
        return [sample for family in self.families() for sample in family.samples]

    def scrape(self):
        """A function that gives the value of the one series that matches."""
        samples = self.samples()

        def value(name, **labels):
            name = name if ":" in name else f"sglang:{name}"
            (only,) = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
            return only

        return value
