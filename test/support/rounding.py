"""transformers, made to round where Baton's narrow types do."""

import functools
import statistics

import torch
import transformers

from baton.core.messages import SamplingParams, Submit
from support.oracle import Oracle, oracle_for
from support.variants import is_quantized, through_fp8


def greedy_replies(engine, prompts, new_tokens, launch=None):
    """Runs the prompts together on an InlineEngine, and gives what `check_replies` takes."""
    params = [SamplingParams(count, temperature=0, top_logprobs=0) for count in new_tokens]
    replies = engine.run([Submit(id, prompt, params[id]) for id, prompt in enumerate(prompts)], launch)
    assert [len(replies[id, 0].tokens) for id in range(len(prompts))] == list(new_tokens)
    return [(prompt, replies[id, 0].tokens, replies[id, 0].values) for id, prompt in enumerate(prompts)]


class RoundingOracle(Oracle):
    """Now and then fp32's own noise tips a value over to the next narrow one, which shifts the rest of that reply.

    So it holds most replies to the usual tolerance, and the others to a loose one.
    """

    def __init__(self, folder):
        super().__init__(folder)
        self._unrounded = oracle_for(folder)

    def check_replies(self, replies, tolerance=2e-4):
        """Takes (prompt, tokens, logprobs) for each."""
        errors = [max(self.errors(*reply)) for reply in replies]
        assert statistics.median(errors) <= tolerance and max(errors) <= 0.25, errors
        unrounded_errors = [max(self._unrounded.errors(*reply)) for reply in replies]
        assert statistics.median(unrounded_errors) > 5 * tolerance, "the rounding is too slight to be seen"


class _Fp8Cache(transformers.DynamicCache):
    def update(self, keys, values, *arguments, **options):
        """With latent attention, the two are the latent and the rotated key."""
        keys, values = (x.to(torch.float8_e4m3fn).float() for x in (keys, values))
        return super().update(keys, values, *arguments, **options)

    def update_compressed_states(self, keys, *arguments, **options):
        """These are index keys, or compressed ones."""
        return super().update_compressed_states(keys.to(torch.float8_e4m3fn).float(), *arguments, **options)


class Fp8CacheOracle(RoundingOracle):
    @torch.inference_mode()
    def logits(self, prompt, reply):
        cache = _Fp8Cache(config=self.model.config)
        return self.model(torch.tensor([[*prompt, *reply[:-1]]]), cache=cache).logits[0, len(prompt) - 1 :]


class ScaledFp8CacheOracle(RoundingOracle):
    """It rounds keys and values divided by a checkpoint's scales, given by name. A latent has only the keys'."""

    def __init__(self, folder, scales):
        super().__init__(folder)
        self._scales = {(int(name.split(".")[2]), name.rpartition(".")[2][0]): scales[name].float() for name in scales}

    @torch.inference_mode()
    def logits(self, prompt, reply):
        cache, is_latent = (
            transformers.DynamicCache(config=self.model.config),
            hasattr(self.model.config, "kv_lora_rank"),
        )
        store = cache.update

        def update(keys, values, layer, *arguments, **options):
            k = self._scales[layer, "k"]
            v = k if is_latent else self._scales.get((layer, "v"), k)
            rounded = (
                (x / s).clamp(-448, 448).to(torch.float8_e4m3fn).float() * s for x, s in ((keys, k), (values, v))
            )
            return store(*rounded, layer, *arguments, **options)

        cache.update = update
        return self.model(torch.tensor([[*prompt, *reply[:-1]]]), cache=cache).logits[0, len(prompt) - 1 :]


class _Bf16StateCache(transformers.DynamicCache):
    def update_recurrent_state(self, state, *arguments, **options):
        return super().update_recurrent_state(state.bfloat16().float(), *arguments, **options)


class Bf16StateOracle(RoundingOracle):
    """State is rounded between steps. Here the first takes all of the prompt but its last token, as in a hand-off."""

    @torch.inference_mode()
    def logits(self, prompt, reply):
        cache = _Bf16StateCache(config=self.model.config)
        steps = prompt[:-1], *([token] for token in (prompt[-1], *reply[:-1]))
        return torch.stack([self.model(torch.tensor([step]), cache=cache).logits[0, -1] for step in steps][1:])


class Fp8ExpertsOracle(RoundingOracle):
    """The fused experts quantize what goes into both of their products. So does a shared one of their size."""

    def __init__(self, folder):
        super().__init__(folder)
        for name, module in self.model.named_modules():
            if name.endswith(".experts"):
                module.forward = functools.partial(_fp8_experts, module)
            elif ".shared_expert" in name and name.endswith("_proj") and self._is_expert_sized(module):
                module.register_forward_pre_hook(lambda _, inputs: _as_fp8_input(*inputs))

    def _is_expert_sized(self, linear):
        config = self.model.config
        return linear.weight.numel() == config.hidden_size * config.moe_intermediate_size


class Fp8InputsOracle(RoundingOracle):
    """In a step of many tokens, so do the dense products."""

    def __init__(self, folder):
        super().__init__(folder)
        for name, module in self.model.named_modules():
            if is_quantized(f"{name}.weight"):
                module.register_forward_pre_hook(lambda _, inputs: _as_fp8_input(*inputs))


def _fp8_experts(module, x, experts, weights):
    gate, up = torch.einsum("th,tkih->tki", _as_fp8_input(x), module.gate_up_proj[experts]).chunk(2, dim=-1)
    activated = _as_fp8_input(torch.nn.functional.silu(gate) * up)
    return torch.einsum("tki,tkhi,tk->th", activated, module.down_proj[experts], weights)


def _as_fp8_input(x):
    """A token has a scale for the columns of each block of the weight: 32 in `as_fp8`."""
    return torch.cat([through_fp8(part, part.abs().amax(-1, keepdim=True)) for part in x.split(32, dim=-1)], dim=-1)
