"""transformers as a peer: its batched `generate` in fp32, whose replies Baton's should equal."""

import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from benchmark.cpu.timing import Prompts, Timing, from_arrivals


def load(folder: Path) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # Greedy and with no end token, whatever the model prefers.
    model.generation_config = GenerationConfig()  # type: ignore[no-untyped-call]
    return model


@torch.inference_mode()
def generate(model: Any, prompts: Prompts, new_tokens: int) -> Timing:
    ids, began_s, times_s = torch.tensor(prompts), time.perf_counter(), list[float]()
    clock = SimpleNamespace(put=lambda tokens: times_s.append(time.perf_counter() - began_s), end=lambda: None)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, streamer=clock)
    return from_arrivals([times_s[1:]], output[:, ids.shape[1] :].tolist(), new_tokens)  # the first put is the prompt
