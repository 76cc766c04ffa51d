"""Builds a draft beside its target, and fills it with weights."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

from baton.models.base import Blueprint
from baton.models.decoder.model import Decoder
from baton.models.digest import weights_digest
from baton.models.draft.base import Draft, DraftConfig, DraftKind
from baton.models.draft.checkpoint import read_draft_checkpoint
from baton.models.draft.ends import build_ends
from baton.models.draft.heads import Eagle, Eagle3, NextN
from baton.models.draft.standalone import Standalone
from baton.models.loader import fill
from baton.models.parameters import Fp8Policy


def draft_digest(draft: DraftConfig, hashes: Mapping[str, int]) -> str:
    """Equal for drafts that write the same cache entries, wherever their files are and however these name things."""
    shape = replace(draft.config, architecture="", renames=(), extras=(), eos_token_ids=(), sampling_defaults={})
    described = draft.kind.name, draft.taps, draft.head_vocab_size, draft.normed_residual, shape, weights_digest(hashes)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


def load_draft(
    draft: DraftConfig, blueprint: Blueprint, target_blueprint: Blueprint, target: Decoder, is_dummy: bool
) -> Draft:
    """On the last stage, once the target is loaded. Of `blueprint.parameters` it sets what the checkpoint decides."""
    parameters = blueprint.parameters
    parameters.stored = {} if is_dummy else read_draft_checkpoint(draft)
    parameters.fp8 = _fp8_policy(draft, parameters.fp8, target_blueprint, is_dummy)
    model = build_draft(draft, blueprint, target_blueprint, target)
    fill(parameters, None if is_dummy else draft.folder)
    return model


def build_draft(draft: DraftConfig, blueprint: Blueprint, target_blueprint: Blueprint, target: Decoder) -> Draft:
    """Its slots are still to be filled."""
    if draft.kind is DraftKind.STANDALONE:
        return Standalone(blueprint, target_blueprint.config.vocab_size)
    ends = build_ends(draft, blueprint, target_blueprint, target)
    if draft.kind is DraftKind.EAGLE3:
        return Eagle3(blueprint, ends, draft, target_blueprint.config.hidden_size)
    return (Eagle if draft.kind is DraftKind.EAGLE else NextN)(blueprint, ends)


def _fp8_policy(draft: DraftConfig, given: Fp8Policy, target: Blueprint, is_dummy: bool) -> Fp8Policy:
    if draft.config.fp8_block is not None:
        return Fp8Policy(draft.config.fp8_block, quantizes=is_dummy, kernels=given.kernels)
    if draft.kind is not DraftKind.NEXTN:
        return given
    # It shares the target's dispatcher, which may send tokens in FP8 if the target's experts are.
    shared = target.parameters.fp8
    return replace(shared, quantizes=shared.quantizes or target.config.fp8_block is not None)
