"""Runs plans on the fake model. Like the real executor, it knows only what plans have told it."""

from baton.core.layout import HOLE
from baton.core.plan import StepResult
from simulation.model import Context, sample


class _Row:
    def __init__(self, layout, context_length):
        self.tokens = [0] * context_length
        self.blocks = [[HOLE] * group.width * len(layout.pages(0, context_length)) for group in layout.groups]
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
        self._lanes = [
            (index, origin)
            for index, group in enumerate(layout.groups)
            for origin in layout.offsets(group, group.fields[0]).ravel().tolist()
        ]
        self._rows = [_Row(layout, config.context_length) for _ in range(config.max_running)]

    def run(self, plan, salts, since):
        """`salts` has one for each row that joins, and `since` is the count of allocations when the plan was built."""
        for join in plan.joins:
            self._rows[join.row].seat(join, salts[join.row])
        for group, row, index, block in plan.entries:
            self._rows[row].blocks[group][index] = block
        self._copy(plan.copies, since)
        result = StepResult([], [])
        for span in plan.spans:
            self._run_span(span, since, result)
        self._copy(plan.checkpoints, since)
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

    def _copy(self, pairs, since):
        memory, size = self._memory, self._memory.block_cells
        for source, target in pairs:
            memory.write(target * size, memory.cells[source * size : (source + 1) * size], since)

    def _addresses(self, row, index, origin, start, end):
        """Of one lane's cells for these tokens."""
        group, size, block_cells = self._layout.groups[index], self._layout.page_size, self._memory.block_cells
        blocks, (column, offset) = row.blocks[index], divmod(origin, block_cells)
        if group.recurrent:
            return [blocks[column] * block_cells + offset]
        return [blocks[t // size * group.width + column] * block_cells + offset + t % size for t in range(start, end)]

    def _read(self, row, index, origin, end):
        addresses = self._addresses(row, index, origin, self._layout.groups[index].first_needed(end), end)
        return tuple(self._memory.cells[address] for address in addresses)

    def _write(self, row, index, origin, start, cells, since):
        addresses = self._addresses(row, index, origin, start, start + len(cells))
        for address, cell in zip(addresses, cells[-len(addresses) :], strict=True):
            self._memory.write(address, [cell], since)
