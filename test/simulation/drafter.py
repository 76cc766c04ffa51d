"""A fake draft model. It checks that every entry of its cache which a plan calls valid is the right one."""

from simulation.model import MASK, Context, Lane, sample


class Drafter:
    def __init__(self, executor, drafting, model_groups):
        self._executor, self._drafting, self._model_groups = executor, drafting, model_groups
        self._group = executor.layout.groups[0]
        has_cache = len(self._group.fields) > len(model_groups[0].fields)
        self._origin = int(executor.layout.offsets(self._group, self._group.fields[-1])[0, 0, 0]) if has_cache else None

    def follow(self, row, span, count, since):
        """Call it once the span has sampled."""
        if self._origin is None or (self._drafting.catches_up and not count):
            return
        if span.redraft:
            # Other requests may share these pages, and would write the same.
            self._write(row, span.redraft[0], min(span.redraft[1], span.start), since, may_be_published=True)
        self._write(row, span.start, span.end, since)
        if span.proposes:
            first = max(min(span.draft_from, span.start), self._group.first_needed(span.start))
            memory, addresses = self._executor.memory, self._addresses(row, first, span.start)
            if any(memory.is_recycled(address, since) for address in addresses):
                return  # its request has ended, and this is the step past its end
            cells = [memory.cells[address] for address in addresses]
            assert cells == self._cells(row, first, span.start), "a draft reads an entry that is not its own"

    def propose(self, row, latest, count, since):
        """Right about three times in four."""
        new, context = row.join, Context(self._model_groups, row.salt)
        context.run(row.tokens[:latest])
        for position in range(latest + 1, latest + 1 + count):
            (hidden,) = context.run([row.tokens[position - 1]])
            token, _ = sample(hidden, new.params.seed, new.sample, position, new.prompt_length)
            row.tokens[position] = token if hidden % 4 else 0
        if block := self._drafting.block_tokens:
            for address in self._addresses(row, latest, latest + block):
                self._executor.memory.write(address, [MASK], since)
        elif self._origin is not None:
            self._write(row, latest, latest + count - self._drafting.reads_next_token, since)
        kept = hidden % (1 + count) if self._drafting.cuts_drafts else count
        return tuple(row.tokens[latest + 1 : latest + 1 + kept])

    def _cells(self, row, start, end):
        return [hash((at, row.tokens[at + self._drafting.reads_next_token])) for at in range(start, end)]

    def _addresses(self, row, start, end):
        return list(self._executor.addresses(row, Lane(0, self._origin), start, end).values())

    def _write(self, row, start, end, since, may_be_published=False):
        for address, cell in zip(self._addresses(row, start, end), self._cells(row, start, end), strict=True):
            self._executor.memory.write(address, [cell], since, may_be_published)
