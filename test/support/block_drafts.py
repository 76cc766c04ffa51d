"""Tiny DFlash and DSpark drafts in their published formats, and what they should draft, by transformers' DFlash."""

import json

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy
from transformers.cache_utils import DFlashCache

from support.checkpoints import VOCAB_SIZE
from support.drafts import Pair, saved_config
from support.oracle import oracle_for
from support.variants import read_tensors, rewrite

MASK, RANK = VOCAB_SIZE - 2, 8
_SIZES = {"intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_NO_TOKENS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))


class PlainBlockDraft(nn.Module):
    """With `markov` it is DSpark, whose block has no position for the newest token unless `from_anchor` is off."""

    def __init__(self, target, drafts=5, window=None, markov=None, from_anchor=True, is_native=False, seed=0):
        super().__init__()
        sizes = saved_config(target)
        self.target, self.drafts, self.markov, self.is_native = target, drafts, markov, is_native
        self.shift, hidden = int(bool(markov) and from_anchor), sizes["hidden_size"]
        self.config = transformers.MuseGlimmerAssistantConfig(
            hidden_size=hidden,
            num_hidden_layers=2,
            layer_types=["sliding_attention" if window else "full_attention", "full_attention"],
            sliding_window=window or 4096,
            rope_parameters={"rope_type": "default", "rope_theta": 3000.0},
            block_size=drafts + (not markov),
            mask_token_id=MASK,
            target_layer_ids=[sizes["num_hidden_layers"] - 2, 0][: sizes["num_hidden_layers"] - 1],
            **_SIZES | _NO_TOKENS,
        )
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(seed)
            self.backbone = transformers.MuseGlimmerAssistantModel(self.config)
            heads = {"markov_w1": nn.Embedding(VOCAB_SIZE, RANK), "markov_w2": nn.Linear(RANK, VOCAB_SIZE, bias=False)}
            heads |= {"gate_proj": nn.Linear(hidden + RANK, RANK)} if markov == "gated" else {}
            heads |= {"joint_proj": nn.Linear(hidden + 2 * RANK, 3 * RANK)} if markov == "rnn" else {}
            self.markov_head = nn.ModuleDict(heads if markov else {})
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(hidden + RANK, 1)} if markov else {})
            for name, tensor in self.backbone.named_parameters():
                tensor.uniform_(0.7, 1.3) if "norm" in name else tensor.normal_(std=0.15)

    def save(self, folder):
        """As transformers saves it, or else as z-lab and DeepSeek publish theirs."""
        if self.is_native:
            self.backbone.save_pretrained(folder)
            return Pair("dflash", self.target, folder)
        config = self.config.to_dict() | {"model_type": "qwen3", "vocab_size": VOCAB_SIZE}
        own = {key: config.pop(key) for key in ("mask_token_id", "target_layer_ids")}
        if self.markov:
            config |= own | {"markov_rank": RANK, "markov_head_type": self.markov, "sample_from_anchor": self.shift > 0}
        else:
            config |= {"dflash_config": own, "architectures": ["DFlashDraftModel"]}
        tensors = {
            name.removeprefix("backbone.").removeprefix("encoder.").replace("output_norm_enc", "hidden_norm"): tensor
            for name, tensor in self.state_dict().items()
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors")
        return Pair("dspark" if self.markov else "dflash", self.target, folder)

    def hidden(self, tokens):
        """[sequences, drafts, size], after sequences that end in their newest token."""
        target, size = oracle_for(self.target).model.requires_grad_(False), self.drafts + 1 - self.shift
        states = target(tokens[:, :-1], output_hidden_states=True).hidden_states
        context = torch.cat([states[layer + 1] for layer in self.config.target_layer_ids], dim=2)
        block = torch.cat((tokens[:, -1:], torch.full((len(tokens), size - 1), MASK)), dim=1)
        masks = None if self.is_native else self._masks(context.shape[1], size)
        cache = DFlashCache(config=self.config) if self.is_native else None
        if cache is not None:
            cache.set_previous_accepted_tokens(context.shape[1])
        done = self.backbone(target.get_input_embeddings()(block), context, masks, cache=cache)
        return done.last_hidden_state[:, 1 - self.shift :]

    def _masks(self, known, size):
        """In the published drafts, a sliding layer is causal."""
        distances = torch.arange(known, known + size)[:, None] - torch.arange(known + size)
        is_hidden = (distances < 0) | (distances >= self.config.sliding_window)
        full = torch.zeros(1, 1, size, known + size)
        return {"full_attention": full, "sliding_attention": full.masked_fill(is_hidden, -torch.inf)}

    def forward(self, tokens, forced=None):
        """The logits of each draft, and the logits of its confidence. Each follows the likeliest, or the `forced`."""
        hidden, heads = self.hidden(tokens), self.markov_head
        logits = oracle_for(self.target).model.lm_head(hidden)
        if not self.markov:
            return logits, None
        token, state, rows, confidence = tokens[:, -1], torch.zeros(len(tokens), RANK), [], []
        for depth in range(self.drafts):
            own, latent = hidden[:, depth], heads["markov_w1"](token)
            confidence.append(self.confidence_head["proj"](torch.cat((own, latent), dim=1)))
            if self.markov == "gated":
                latent = torch.sigmoid(heads["gate_proj"](torch.cat((own, latent), dim=1))) * latent
            if self.markov == "rnn":
                gate, candidate, output = heads["joint_proj"](torch.cat((state, latent, own), dim=1)).split(RANK, 1)
                state, latent = gate.sigmoid() * state + (1 - gate.sigmoid()) * candidate.tanh(), output.tanh()
            rows.append(logits[:, depth] + heads["markov_w2"](latent))
            token = rows[-1].argmax(1) if forced is None else forced[:, depth]
        return torch.stack(rows, dim=1), torch.cat(confidence, dim=1)

    def learn(self, steps=80):
        """Trains it on the target's greedy replies to random prompts."""
        generator, optimizer = torch.Generator().manual_seed(0), torch.optim.Adam(self.parameters(), 5e-3)
        prompts = torch.randint(256, (256, 4), generator=generator)
        settings = {"max_new_tokens": 12 + self.drafts, "eos_token_id": None, "do_sample": False}
        texts = oracle_for(self.target).model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)
        for step in range(steps):
            batch, known = texts[torch.randint(256, (32,), generator=generator)], 5 + step % 12
            wanted = batch[:, known : known + self.drafts]
            logits, confidence = self(batch[:, :known], wanted)
            loss = cross_entropy(logits.mT, wanted)
            if confidence is not None:
                loss += nn.functional.binary_cross_entropy_with_logits(confidence, (logits.argmax(2) == wanted).float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return self


def predictable(source, folder):
    """A target whose layers do so little that a head learns much of it in seconds."""
    tensors = read_tensors(source)
    for name in [name for name in tensors if any(part in name for part in ("o_proj", "out_proj", "down_proj"))]:
        tensors[name] = tensors[name] * 0.004
    return rewrite(source, folder, tensors)


def trained_pair(algorithm, source, folder):
    draft = PlainBlockDraft(predictable(source, folder / "target"), markov="vanilla" if algorithm == "dspark" else None)
    return draft.learn().save(folder / "draft")
