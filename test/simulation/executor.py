"""Runs plans on one stage of the fake model. Like the real executor, it knows only what plans have told it."""

from msgspec.structs import replace

from baton.core.kv_cache.layout import HOLE
from baton.core.plan import StepResult
from simulation.drafter import Drafter
from simulation.memory import Memory
from simulation.model import MASK, Lane, attend, embed, refine, sample, score


class _Row:
    def __init__(self, layout, context_length):
        self.tokens = [0] * context_length
        self.blocks = [[HOLE] * group.width * len(layout.pages(0, context_length)) for group in layout.groups]
        self.join = self.salt = None
        self.masked_until = 0
        self.end = 0  # of its accepted tokens; only the last stage knows
        self.draft_inputs = {}  # for each recurrent lane, the states after its last span's drafts, by position

    def add_request(self, new, salt, prompt, forked):
        """What the last request left beyond these tokens and blocks stays there."""
        self.join, self.salt, self.draft_inputs = new, salt, {}
        self.masked_until = len(prompt) + len(new.tokens)
        self.tokens[: len(prompt) + len(new.tokens)] = *prompt, *new.tokens
        for table, before, blocks in zip(self.blocks, forked, new.blocks, strict=True):
            table[: len(before) + len(blocks)] = *before, *blocks


class Executor:
    def __init__(self, layout, config, pool, stage, model_groups):
        self.layout = layout
        self.memory = Memory(layout, pool)
        self._block = config.block_tokens
        self._is_last = stage == config.stages - 1
        layers = sorted(
            (layer, index, field.ratio, origins)
            for index, (group, model_group) in enumerate(zip(layout.groups, model_groups, strict=True))
            for field in group.fields[: len(model_group.fields)]
            for layer, origins in zip(field.layers, layout.offsets(group, field)[0].tolist(), strict=True)
        )
        self._lanes = [Lane(index, origin, ratio) for _, index, ratio, origins in layers for origin in origins]
        self._rows = [_Row(layout, config.context_length) for _ in range(config.max_running)]
        self._drafter = (
            Drafter(self, config.drafting, model_groups) if config.drafting.max_drafts and self._is_last else None
        )

    def run(self, plan, salts, since, incoming):
        """Returns what the next stage takes as `incoming`, or the result if there is none.

        `salts` has one for each row that joins, and `since` is the count of allocations when the plan was built.
        """
        self._apply(plan, salts)
        self._copy(plan.copies, since)
        spans = [replace(span, start=self._rows[span.row].end) if span.follows else span for span in plan.spans]
        for span in spans if self._block > 1 else ():
            if span.samples and (row := self._rows[span.row]).masked_until < span.end:
                row.tokens[row.masked_until : span.end] = [MASK] * (span.end - row.masked_until)
                row.masked_until = span.end
        inputs = zip(spans, incoming or map(self._embed, spans), strict=True)
        outgoing = [self._run_span(span, hidden, since) for span, hidden in inputs]
        self._copy(plan.checkpoints, since)
        if not self._is_last:
            return outgoing
        if self._block > 1:
            return self._refine(spans, outgoing)
        scores = tuple(self._score(spans[n], outgoing[n], start, stop) for n, start, stop in plan.scores)
        return replace(self._answer(spans, outgoing, plan.proposes, since), scores=scores)

    def _refine(self, spans, outgoing):
        blocks = []
        for span, hidden in zip(spans, outgoing, strict=True):
            if span.samples:
                row, own = self._rows[span.row], slice(span.start, span.end)
                row.tokens[own] = refine(row.tokens[own], hidden, span.start, row.join.params.seed, row.join.sample)
                blocks.append(tuple(row.tokens[own]))
        return StepResult(
            [() if MASK in block else block for block in blocks], [b""] * len(blocks), drafts=tuple(blocks)
        )

    def _score(self, span, hidden, start, stop):
        return b"".join(
            score(hidden[at - span.start], self._rows[span.row].tokens[at + 1]) for at in range(start, stop)
        )

    def _apply(self, plan, salts):
        for new in plan.new_requests:
            prompt = [] if new.prompt_row is None else self._rows[new.prompt_row].tokens[: new.prompt_length]
            self._rows[new.row].add_request(new, salts[new.row], prompt, list(self._forked_blocks(new)))
        for row, position, token in plan.tokens:
            self._rows[row].tokens[position] = token
        for group, row, index, block in plan.entries:
            self._rows[row].blocks[group][index] = block

    def _forked_blocks(self, new):
        for index, group in enumerate(self.layout.groups):
            count = group.width * new.omitted_pages[index]
            yield self._rows[new.prompt_row].blocks[index][:count] if count and not group.window else [HOLE] * count

    def _embed(self, span):
        row = self._rows[span.row]
        return [embed(token, row.salt) for token in row.tokens[span.start : span.end]]

    def _run_span(self, span, hidden, since):
        row = self._rows[span.row]
        for lane in self._lanes:
            group, kept = self.layout.groups[lane.group], span.length
            if span.start in (taped := row.draft_inputs.pop(lane, {})):
                self._write(row, lane, span.start - 1, [taped[span.start]], since)
            hidden, _ = attend(group, lane.ratio, span.start, self._read(row, lane, span.start), hidden, self._block)
            if group.recurrent and span.drafts:
                row.draft_inputs[lane], kept = dict(enumerate(hidden[1:], span.start + 2)), 1
            self._write(row, lane, span.start, hidden[:kept], since)
        return hidden

    def _answer(self, spans, outgoing, count, since):
        tokens, logprobs, drafts = [], [], []
        for span, hidden in zip(spans, outgoing, strict=True):
            row = self._rows[span.row]
            sampled = list(self._sample(row, span, hidden)) if span.samples else []
            row.end = span.end - span.drafts + max(0, len(sampled) - 1)
            if self._drafter is not None:
                self._drafter.follow(row, span, count, since)
            if span.samples:
                tokens.append(tuple(token for token, _ in sampled))
                logprobs.append(b"".join(logprob for _, logprob in sampled))
                drafts.append(self._drafter.propose(row, row.end, count, since) if span.proposes else ())
        return StepResult(tokens, logprobs, drafts=tuple(drafts))

    def _sample(self, row, span, hidden):
        """A sampled token goes into this stage's row, and no other's. It stops at the first that was not drafted."""
        for position, entry in enumerate(hidden[-1 - span.drafts :], span.end - span.drafts):
            drafted = row.tokens[position]
            token, logprob = sample(entry, row.join.params.seed, row.join.sample, position, row.join.prompt_length)
            row.tokens[position] = token
            yield token, logprob
            if token != drafted:
                return

    def _copy(self, pairs, since):
        memory, size = self.memory, self.memory.block_cells
        for source, target in pairs:
            memory.write(target * size, memory.cells[source * size : (source + 1) * size], since)

    def addresses(self, row, lane, start, end):
        """Of one lane's cells for these tokens, by token."""
        group, size, block_cells = self.layout.groups[lane.group], self.layout.page_size, self.memory.block_cells
        blocks, (column, offset) = row.blocks[lane.group], divmod(lane.origin, block_cells)
        if group.recurrent:
            return {end - 1: blocks[column] * block_cells + offset}
        return {
            t: blocks[t // size * group.width + column] * block_cells + offset + t % size // lane.ratio
            for t in range(start + -(start + 1) % lane.ratio, end, lane.ratio)
        }

    def _read(self, row, lane, end):
        addresses = self.addresses(row, lane, self.layout.groups[lane.group].first_needed(end), end)
        return tuple(self.memory.cells[address] for address in addresses.values())

    def _write(self, row, lane, start, cells, since):
        for token, address in self.addresses(row, lane, start, start + len(cells)).items():
            self.memory.write(address, [cells[token - start]], since)
