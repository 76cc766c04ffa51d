"""Builds a draft beside its target, and fills it with weights."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from baton.layers.quantization.base import QuantMethod, choose_quant_method
from baton.layers.quantization.formats import on_load_configs
from baton.models.context import BuildContext
from baton.models.decoder.embedding import EMBEDDING, HEAD, Embedding, LmHead
from baton.models.decoder.model import Decoder
from baton.models.draft.base import Draft, DraftConfig, DraftKind
from baton.models.draft.blocks import BlockDraft, HyperBlockDraft
from baton.models.draft.checkpoint import is_copy, read_draft_checkpoint
from baton.models.draft.models import (
    DraftVocabulary,
    Eagle,
    Eagle3,
    HyperNextN,
    NextN,
    Standalone,
    clamp_tokens,
    resize_logits,
)
from baton.models.loader.digest import weights_digest
from baton.models.loader.weights import fill, read_tensor
from baton.models.parameters import Parameters
from baton.utils.errors import StartupError

_EMBEDDING, _HEAD = f"{EMBEDDING}.weight", f"{HEAD}.weight"
_OFFSETS = "d2t"  # for each of an EAGLE3 head's tokens, how much higher the target's id for it is


def _has_own(name: str, context: BuildContext, target: BuildContext) -> bool:
    parameters = context.parameters
    if context.config.hidden_size != target.config.hidden_size:
        return True
    if name in parameters.stored and not is_copy(parameters.stored[name], target.parameters.stored.get(name)):
        return True
    parameters.skipped.add(name)
    return False


def _own_embedding(context: BuildContext, target: BuildContext) -> Callable[[Tensor], Tensor] | None:
    if not _has_own(_EMBEDDING, context, target):
        return None
    embedding, size = Embedding(context), context.config.vocab_size
    return embedding if size >= target.config.vocab_size else lambda tokens: embedding(clamp_tokens(tokens, size))


def _load_embedding(target: BuildContext) -> Embedding:
    """Loads the target's embedding on a pipeline stage that is not the first."""
    stored = {name: tensor for name, tensor in target.parameters.stored.items() if name == _EMBEDDING}
    own = target.parameters
    parameters = Parameters(own.device, own.dtype, stored, unquantized=own.unquantized, dummy_dtype=own.dummy_dtype)
    embedding = Embedding(replace(target, parameters=parameters))
    fill(parameters, stored[_EMBEDDING].file.parent if stored else None)
    return embedding


def _own_head(draft: DraftConfig, context: BuildContext, target: BuildContext) -> Callable[[Tensor], Tensor] | None:
    size = target.config.vocab_size
    context.parameters.skipped.add(_OFFSETS)  # integers, which no slot takes
    if draft.head_vocab_size is not None:
        head = LmHead(replace(context, config=replace(draft.config, vocab_size=draft.head_vocab_size)), None)
        tokens = _head_tokens(draft, draft.head_vocab_size, context.parameters, size)
        return lambda features: _scatter_logits(head(features), tokens, size)
    if not _has_own(_HEAD, context, target):
        return None
    whole = LmHead(context, None)
    return lambda features: resize_logits(whole(features), size)


def _scatter_logits(logits: Tensor, tokens: Tensor, size: int) -> Tensor:
    """From logits for some `tokens` to logits for all."""
    return logits.new_full((len(logits), size), -math.inf).index_copy_(1, tokens, logits)


def _head_tokens(draft: DraftConfig, count: int, parameters: Parameters, target_size: int) -> Tensor:
    """The target's id for each of the head's tokens. With dummy weights they are the first."""
    tokens, stored = torch.arange(count), parameters.stored
    is_mapped = _OFFSETS in stored and stored[_OFFSETS].shape == (count,)
    if is_mapped:
        tokens += read_tensor(stored[_OFFSETS]).long()
    if (stored and not is_mapped) or tokens.min() < 0 or tokens.max() >= target_size:
        raise StartupError(
            f"The draft {draft.folder} has no {_OFFSETS} that maps its {count} tokens into the model's {target_size}; "
            "choose a head that was trained for this model."
        )
    return tokens.to(parameters.device)


def draft_digest(draft: DraftConfig, hashes: Mapping[str, int]) -> str:
    """A digest that is equal for drafts that write the same KV cache, whatever their paths and tensor names."""
    shape = replace(draft.config, architecture="", renames=(), extras=(), eos_token_ids=(), sampling_defaults={})
    shape = replace(shape, blocks=None)
    described = draft.kind.name, draft.aux_layers, draft.head_vocab_size, draft.normed_residual, shape
    return hashlib.sha256(repr((*described, weights_digest(hashes))).encode()).hexdigest()[:32]


def load_draft(
    draft: DraftConfig, context: BuildContext, target_context: BuildContext, target: Decoder, is_dummy: bool
) -> Draft:
    """Loads a draft on the last stage, after the target. Sets the checkpoint of `context.parameters`."""
    parameters = context.parameters
    stored = {} if is_dummy else read_draft_checkpoint(draft)
    parameters.use_checkpoint(stored, _quant_method(draft, parameters.quant, target_context, is_dummy))
    model = build_draft(draft, context, target_context, target)
    fill(parameters, None if is_dummy else draft.folder)
    return model


def build_draft(draft: DraftConfig, context: BuildContext, target_context: BuildContext, target: Decoder) -> Draft:
    """Builds a draft whose weights are still to be loaded."""
    if draft.kind is DraftKind.STANDALONE:
        return Standalone(context, target_context.config.vocab_size)
    # Heads are trained on the target's bare matrix, without the scale that Gemma and Granite apply.
    embed = _own_embedding(context, target_context) or (target.embedding or _load_embedding(target_context)).unscaled
    vocabulary = DraftVocabulary(embed, _own_head(draft, context, target_context) or target.logits)
    if draft.config.blocks is not None:
        return (HyperBlockDraft if draft.config.hyper else BlockDraft)(
            context, vocabulary, draft, target_context.config
        )
    if draft.kind is DraftKind.EAGLE3:
        return Eagle3(context, vocabulary, draft, target_context.config)
    if draft.kind is DraftKind.EAGLE:
        return Eagle(context, vocabulary)
    return (HyperNextN if draft.config.hyper else NextN)(context, vocabulary)


def _quant_method(draft: DraftConfig, given: QuantMethod, target: BuildContext, is_dummy: bool) -> QuantMethod:
    if draft.config.quant_config is not None:
        return choose_quant_method(draft.config.quant_config, None, given.kernels, is_dummy, given.panel_rows)
    if draft.kind is not DraftKind.NEXTN and not draft.shares_experts:
        return given
    # It shares the target's dispatcher, which may send tokens in the form that the target's experts take.
    shared = target.parameters.quant
    return replace(shared, quantizes=shared.quantizes or (shared.name in on_load_configs() and not shared.others))
