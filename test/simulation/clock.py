"""Simulated time. A step of the model takes about one unit."""

from heapq import heappop, heappush
from itertools import count


class Clock:
    def __init__(self):
        self.now = 0.0
        self._agenda = []
        self._order = count()  # calls that are due together keep the order in which they were made

    def at(self, time, call, *args):
        heappush(self._agenda, (time, next(self._order), call, args))

    def after(self, delay, call, *args):
        heappush(self._agenda, (self.now + delay, next(self._order), call, args))

    def run_until(self, time):
        agenda = self._agenda
        while agenda and agenda[0][0] <= time:
            self.now, _, call, args = heappop(agenda)
            call(*args)
        self.now = time
