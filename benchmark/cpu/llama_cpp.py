"""llama.cpp as a peer: its own batched benchmark, with fp16 weights and KV cache."""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from baton.core.arithmetic import cdiv
from baton.utils.errors import StartupError
from benchmark.cpu.timing import Timing

PROGRAM = "llama-batched-bench"
_CONTEXT_STEP = 256  # it rounds each sequence's share of the context to this


def find_program(folder: Path | None) -> Path | None:
    """Finds the program in `folder`, where it must be, or else on PATH if it is there."""
    found = shutil.which(PROGRAM, path=folder)
    if folder is not None and found is None:
        raise StartupError(f"There is no {PROGRAM} in {folder}; check --llama-cpp.")
    if found is not None and find_spec("gguf") is None:
        raise StartupError("Timing llama.cpp needs the gguf package, which Baton's `test` extra installs.")
    return Path(found) if found else None


def write_gguf(model: Any, path: Path) -> Path:
    """Converts a Llama of transformers. With no vocabulary and the rows' order kept, it is only good for timing."""
    import gguf

    config = model.config
    if config.model_type != "llama":
        raise StartupError(f"Only a Llama can be converted for llama.cpp, and this is a {config.model_type}.")
    sizes = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
    }
    writer = gguf.GGUFWriter(path, "llama")
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config.rms_norm_eps)
    writer.add_string("tokenizer.ggml.model", "none")
    their_names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        module, _, kind = name.rpartition(".")
        writer.add_tensor(
            f"{their_names[module]}.{kind}", (parameter.half() if parameter.dim() > 1 else parameter).detach().numpy()
        )
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


@dataclass(frozen=True)
class LlamaCpp:
    """Times a batch with llama.cpp's own benchmark program."""

    program: Path
    weights: Path
    threads: int

    def __call__(self, prompts: list[list[int]], new_tokens: int) -> Timing:
        """The program makes up prompts of these lengths, samples nothing, and does not time its load and warm-up."""
        batch, prompt_tokens = len(prompts), len(prompts[0])
        flags = {
            "--model": self.weights,
            "--threads": self.threads,
            "--ctx-size": batch * cdiv(prompt_tokens + new_tokens, _CONTEXT_STEP) * _CONTEXT_STEP,
            "--device": "none",
            "--output-format": "jsonl",
            "-npl": batch,
            "-npp": f"{prompt_tokens},1",  # its last line is sometimes lost as it exits, so a spare run follows
            "-ntg": new_tokens - 1,  # steps after the prompt's, which gives the first token
        }
        command = [str(self.program), *(str(word) for flag in flags.items() for word in flag)]
        run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        # With no decode steps, it prints their speed as C does.
        results = [
            json.loads(line) for line in re.sub("-?nan", "null", run.stdout).splitlines() if line.startswith("{")
        ]
        if run.returncode or not results:
            raise StartupError(f"{PROGRAM} gave no time, and the status {run.returncode}:\n{run.stderr[-2000:]}")
        return Timing(results[0]["t"], results[0]["t_tg"] / (new_tokens - 1) if new_tokens > 1 else None)
