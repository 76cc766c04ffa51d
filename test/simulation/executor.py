"""Runs plans on the fake model. Like the real executor, it knows only what plans have told it."""

from baton.core.layout import HOLE
from baton.core.plan import StepResult
from simulation.model import Context, lanes_of, sample


class _Row:
    def __init__(self, layout, context_length):
        self.tokens = [0] * context_length
        self.blocks = [[HOLE] * len(layout.pages(0, context_length)) for _ in layout.groups]
        self.join = self.salt = None

    def seat(self, join, salt):
        """What the last request left beyond these tokens and blocks stays there."""
        self.join, self.salt = join, salt
        self.tokens[: len(join.tokens)] = join.tokens
        for table, blocks in zip(self.blocks, join.blocks, strict=True):
            table[: len(blocks)] = blocks


class Executor:
    def __init__(self, layout, config, memory):
        self._layout = layout
        self._memory = memory
        self._lanes = lanes_of(layout.groups)
        self._rows = [_Row(layout, config.context_length) for _ in range(config.max_running)]

    def run(self, plan, salts, since):
        """`salts` has one for each row that joins, and `since` is the count of allocations when the plan was built."""
        for join in plan.joins:
            self._rows[join.row].seat(join, salts[join.row])
        for group, row, page, block in plan.entries:
            self._rows[row].blocks[group][page] = block
        memory, size = self._memory, self._memory.block_cells
        for source, target in plan.copies:
            memory.write(target * size, memory.cells[source * size : (source + 1) * size], since)
        result = StepResult([], [])
        for span in plan.spans:
            self._run_span(span, since, result)
        return result

    def _run_span(self, span, since, result):
        row, end = self._rows[span.row], span.start + span.length
        context = Context(self._layout.groups, row.salt, [self._read(row, *lane, span.start) for lane in self._lanes])
        entries = [context.run(token) for token in row.tokens[span.start : end]]
        for number, lane in enumerate(self._lanes):
            self._write(row, *lane, span.start, [entry + number for entry in entries], since)
        if span.samples:
            join = row.join
            row.tokens[end], logprob = sample(entries[-1], join.params.seed, join.sample, end, join.prompt_length)
            result.tokens.append((row.tokens[end],))
            result.logprobs.append((logprob,))

    def _read(self, row, group, part, end):
        size, block_cells, cells = self._layout.page_size, self._memory.block_cells, self._memory.cells
        start = self._layout.groups[group].first_needed(end)
        lane = []
        for block in row.blocks[group][start // size : -(-end // size)]:
            offset = block * block_cells + part * size
            lane += cells[offset : offset + size]
        return tuple(lane[start % size : start % size + end - start])

    def _write(self, row, group, part, position, cells, since):
        size = self._layout.page_size
        while cells:
            page, slot = divmod(position, size)
            offset = row.blocks[group][page] * self._memory.block_cells + part * size + slot
            self._memory.write(offset, cells[: size - slot], since)
            position, cells = position + size - slot, cells[size - slot :]
