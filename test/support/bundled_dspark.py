"""A tiny DeepSeek-V4 that bundles a DSpark head, and what that should draft, by transformers' DeepSeek-V4 modules."""

import copy
import re

import torch
from torch import nn

from baton.core.messages import SamplingParams, Submit
from support.checkpoints import VOCAB_SIZE
from support.drafts import Pair
from support.oracle import oracle_for
from support.variants import read_tensors, rewrite

MASK, DRAFTS, READS = VOCAB_SIZE - 2, 5, (0, 2, 3)
# From the names of the modules below to those that DeepSeek publishes.
_NAMES = (
    (r"^(main_\w+)", r"stages.0.\1"),
    (r"^(norm|hc_head|markov_head|confidence_head)", rf"stages.{len(READS) - 1}.\1"),
    (r"^stages", "mtp"),
    (r"hc_head\.hc_", "hc_head_"),
    (r"(attn|ffn)_hc\.", r"hc_\1_"),
    (r"input_layernorm", "attn_norm"),
    (r"post_attention_layernorm", "ffn_norm"),
    (r"self_attn\.(\w+)_proj", r"attn.w\1"),
    (r"self_attn", "attn"),
    (r"q_a_norm", "q_norm"),
    (r"sinks", "attn_sink"),
    (r"mlp", "ffn"),
    (r"e_score_correction_bias", "bias"),
    (r"gate_proj", "w1"),
    (r"down_proj", "w2"),
    (r"up_proj", "w3"),
)


class PlainBundledHead(nn.Module):
    """Its stages are shuffled copies of the target's last layer, which has only a window."""

    def __init__(self, target, rank=8):
        super().__init__()
        model = oracle_for(target).model.model
        self.target, self.rank, hidden = target, rank, model.config.hidden_size
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            self.stages = nn.ModuleList(copy.deepcopy(model.layers[-1]) for _ in READS)
            self.main_norm, self.norm, self.hc_head = map(copy.deepcopy, (model.norm, model.norm, model.hc_head))
            for tensor in self.state_dict().values():
                tensor.copy_(tensor.flatten()[torch.randperm(tensor.numel())].view(tensor.shape))
            self.main_proj = nn.Linear(len(READS) * hidden, hidden, bias=False)
            markov = {"embed": nn.Embedding(VOCAB_SIZE, rank), "head": nn.Linear(rank, VOCAB_SIZE, bias=False)}
            self.markov_head = nn.ModuleDict(markov)
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(hidden + rank, 1, bias=False)})

    def save(self, folder):
        tensors, published = dict(self.state_dict()), {}
        for experts in (f"stages.{stage}.mlp.experts" for stage in range(len(READS))):
            stacks = *tensors.pop(f"{experts}.gate_up_proj").chunk(2, dim=1), tensors.pop(f"{experts}.down_proj")
            for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
                tensors |= {f"{experts}.{number}.{part}_proj.weight": matrix for number, matrix in enumerate(stack)}
        for name, tensor in tensors.items():
            for pattern, replacement in _NAMES:
                name = re.sub(pattern, replacement, name)
            published[name] = tensor
        keys = {"block_size": DRAFTS, "noise_token_id": MASK, "target_layer_ids": READS, "markov_rank": self.rank}
        config = {f"dspark_{key}": value for key, value in keys.items()} | {"num_nextn_predict_layers": 1}
        return Pair("dspark", rewrite(self.target, folder, read_tensors(self.target) | published, **config))

    def _features(self, tokens):
        model, outputs = oracle_for(self.target).model.model, []
        hooks = [model.layers[at].register_forward_hook(lambda *call: outputs.append(call[2])) for at in READS]
        model(tokens, use_cache=False)
        for hook in hooks:
            hook.remove()
        return self.main_norm(self.main_proj(torch.cat([streams.mean(2) for streams in outputs], dim=2)))

    def _mixed_streams(self, tokens):
        """Runs the whole sequence. Before the block, each attention gets the target's features as its input."""
        model, known = oracle_for(self.target).model.model, tokens.shape[1] - 1
        features, ids = self._features(tokens[:, :-1]), torch.cat((tokens, torch.full((1, DRAFTS - 1), MASK)), dim=1)
        embedded, positions = model.embed_tokens(ids), torch.arange(known + DRAFTS)[None]
        mask = torch.zeros(1, 1, known + DRAFTS, known + DRAFTS)
        mask.masked_fill_(positions < known - model.config.sliding_window, -torch.inf)
        rope = {"main": model.rotary_emb(embedded, position_ids=positions, layer_type="main")}
        x = embedded[:, :, None].repeat(1, 1, model.config.hc_mult, 1)
        for stage in self.stages:
            with stage.input_layernorm.register_forward_hook(
                lambda *call: torch.cat((features, call[2][:, known:]), 1)
            ):
                x = stage(x, ids, {"sliding_attention": mask}, positions, position_embeddings=rope)
        return self.hc_head(x)[0, known:]

    @torch.inference_mode()
    def forward(self, tokens):
        """After tokens that end in the newest: the logits before the Markov head, the drafts, and their confidence."""
        mixed = self._mixed_streams(torch.tensor([tokens]))
        logits, drafts, chances = oracle_for(self.target).model.lm_head(self.norm(mixed)), [tokens[-1]], []
        for own, row in zip(mixed, logits, strict=True):
            latent = self.markov_head["embed"].weight[drafts[-1]]
            chances.append(self.confidence_head["proj"](torch.cat((own, latent))).sigmoid())
            drafts.append(int((row + self.markov_head["head"](latent)).argmax()))
        return logits, torch.tensor(drafts[1:]), torch.cat(chances)


def steps_of(engine, prompt, new_tokens):
    """For each step that drafts: the tokens up to its newest, the head's logits, its drafts and their confidence."""
    model, results, calls = engine.executor.drafter._model, [], []
    draft = model.markov.draft

    def noting(hidden, logits, *rest):
        drafts, chances = draft(hidden, logits, *rest)
        calls.append((logits[0].clone(), drafts[0].long().clone(), chances[0].clone()))
        return drafts, chances

    def launch(plan):
        results.append((plan, wait := engine.executor.launch(plan)))
        return wait

    model.markov.draft = noting
    engine.run([Submit(0, prompt, SamplingParams(new_tokens, temperature=0))], launch)
    del model.markov.draft
    tokens, steps = list(prompt), []
    for plan, wait in results:
        tokens += wait().tokens[0] if wait().tokens else ()
        if plan.spans[0].proposes:
            steps.append((list(tokens), *(each.cpu() for each in calls[len(steps)])))
    assert len(steps) > 2
    return steps


@torch.no_grad()
def good_head(source, folder):
    """Its target goes mostly by the last token, as its Markov head knows. Its stages mislead it at times."""
    tensors = read_tensors(source)
    damped = {name: 0.004 * each for name, each in tensors.items() if re.search(r"o_b|down_proj|\.w2\.", name)}
    target = rewrite(source, folder, tensors | damped)
    model = oracle_for(target).model
    head = PlainBundledHead(target, rank=model.config.hidden_size)
    for stage in head.stages:
        stage.self_attn.o_b_proj.weight /= 0.004
        stage.mlp.experts.down_proj /= 0.004
    head.markov_head["embed"].weight.copy_(model.model.norm(model.model.embed_tokens.weight))
    head.markov_head["head"].weight.copy_(model.lm_head.weight)
    head.norm.weight *= 0.3
    return head
