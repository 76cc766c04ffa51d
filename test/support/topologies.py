"""Holds hand-offs between workers of any topology to transformers, on any device."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from support.cache_bytes import needed_bytes
from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, Worker, greedy, in_parallel, running, stopped
from support.variants import as_fp8

CHUNK = 16
LENGTHS = (1, 2, 9, 17, 33, 45, 70)  # around pages, chunks and windows
_rooms = itertools.count(1)


def dp_attention(tp, groups, **options):
    return {"tp": tp, "dp": groups, "enable_dp_attention": True, **options}


@dataclass
class Fleet:
    """Prefill and decode workers of one model, by their flags. Each of the first hands off to each of the second."""

    family: str
    prefills: list[dict]
    decodes: list[dict]
    config: dict = field(default_factory=dict)
    fp8: bool = False
    format: str = ""  # one of `support.quantized`

    def __str__(self):
        sides = (",".join(map(_label, side)) for side in (self.prefills, self.decodes))
        return f"{self.family}{'-fp8' * self.fp8}{self.format and '-'}{self.format}-" + "-to-".join(sides)

    def check(self, checkpoint, tmp_path, tolerance=2e-4, lengths=LENGTHS, new_tokens=12, timeout_s=240, **flags):
        """Returns the decode workers' numbers of graph steps."""
        model = twin = checkpoint(self.family, **self.config)
        if self.fp8:
            model, twin = as_fp8(model, tmp_path)
        elif self.format:
            from support.quantized import quantize  # its libraries are not on a bare GPU host

            model, twin = quantize(model, tmp_path, self.format)
        flags = {"chunked_prefill_size": CHUNK, **flags}
        prefills = [Worker(model, "prefill", **flags | own) for own in self.prefills]
        decodes = [Worker(model, "decode", **flags | own) for own in self.decodes]
        with running(*prefills, *decodes, timeout_s=timeout_s):
            for prefill, decode in itertools.product(prefills, decodes):
                check_hand_offs(prefill, decode, oracle_for(twin), tolerance, lengths, new_tokens)
            return [decode.metric("baton:graph_steps_total") for decode in decodes]


def _label(options):
    sizes = "".join(f"{name}{options[name]}" for name in ("tp", "pp", "dp", "ep") if name in options)
    return (sizes or "tp1") + "attention" * ("enable_dp_attention" in options)


def hand_off(prefill, decode, body):
    return decode.generate(body | prefill.address(next(_rooms) << 16))


def check_hand_offs(prefill, decode, oracle, tolerance=2e-4, lengths=LENGTHS, new_tokens=12):
    """New prompts, all at once: the answers are right, and exactly the bytes that decode needs have moved."""

    def counts():
        moved = [worker.metric("baton:handoff_bytes_total") for worker in (prefill, decode)]
        return [prefill.computed_tokens(), decode.computed_tokens(), *moved]

    before, prompts = counts(), [random_prompt(length, next(_rooms)) for length in lengths]
    results = in_parallel(lambda prompt: hand_off(prefill, decode, greedy(prompt, new_tokens)), prompts)
    for prompt, result in zip(prompts, results, strict=True):
        oracle.check_result(prompt, result, new_tokens, tolerance)
    for worker in (prefill, decode):
        worker.assert_clean()
        assert worker.metric("baton:handoff_failures_total") == 0
    size_bytes = sum(_bytes_needed(oracle.model.config, length - 1, prefill, decode) for length in lengths)
    changes = [now - then for now, then in zip(counts(), before, strict=True)]
    expected = [sum(lengths) - len(lengths), len(lengths), size_bytes, size_bytes]
    assert changes == expected, f"tokens computed and bytes moved on each side are {changes}, not {expected}"


def check_a_burst_of_aborts(prefill, decode, oracle):
    """Half of 200 clients leave at random times, while a rank of each worker stops for a moment."""
    chance, seed = random.Random(0), next(_rooms)
    prompts = [random_prompt(chance.randint(2, 40), (seed, number)) for number in range(200)]
    with running(Gateway([prefill], [decode])) as gateway, ThreadPoolExecutor(100) as threads:
        survivors, leavers = [], []
        for kept, dropped in zip(prompts[::2], prompts[1::2], strict=True):
            survivors.append(threads.submit(gateway.generate, greedy(kept, 3)))
            leavers.append(gateway.unread_request(greedy(dropped, 200)))
        chance.shuffle(leavers)
        for number, leaver in enumerate(leavers):
            leaver.close()
            time.sleep(chance.uniform(0, 0.02))
            if number % 25 == 10:
                with stopped((prefill, decode)[number % 2].ranks()[-1]):
                    time.sleep(0.2)
        for prompt, survivor in zip(prompts[::2], survivors, strict=True):
            oracle.check_result(prompt, survivor.result(), 3)
    for worker in (prefill, decode):
        worker.assert_clean()
    assert decode.metric("sglang:num_aborted_requests_total") > 0 == decode.fallbacks()


def _bytes_needed(config, tokens, prefill, decode):
    options = decode.options
    ranks = options.get("tp", 1) // (options["dp"] if options.get("enable_dp_attention") else 1)
    item_bytes = 2 if options.get("dtype") == "bfloat16" else 4
    unit = options["page_size"] if options["page_size"] == prefill.options["page_size"] else 1
    return needed_bytes(config, tokens, ranks=ranks, page_size=unit, item_bytes=item_bytes)
