"""`ModelConfig`: the architecture of a model, into which each family translates its config.json."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from baton.layers.quantization.formats import QuantConfig
from baton.models.hf_config import RopeConfig


class LayerKind(StrEnum):
    """The kind of a layer's cache: the KV cache of all tokens or of a sliding window, or a recurrent state."""

    FULL = "full"
    WINDOW = "window"
    RECURRENT = "recurrent"


class MixerConfig:
    """The sizes of a family's own mixer: the part of the `Mixer` seam that the front end can ask without torch."""

    def split_sizes(self) -> dict[str, int]:
        """The counts that the ranks of an attention group must divide, by the name that a refusal gives each."""
        return {}

    def repeatable_sizes(self) -> dict[str, int]:
        """The counts that may instead divide the ranks, several of which then hold the same item."""
        return {}


@dataclass(frozen=True)
class MlaConfig(MixerConfig):
    """The sizes of MLA (multi-head latent attention). A query head has `nope_dim` dimensions, then `rotary_dim`."""

    query_rank: int | None  # None if queries are projected in one step
    rank: int
    nope_dim: int
    value_dim: int
    interleaved: bool  # the rotation pairs neighbours, and not a dimension of each half
    norm_eps: float = 1e-6  # of the two low-rank norms, which do not follow rms_norm_eps


@dataclass(frozen=True)
class GatedDeltaConfig(MixerConfig):
    """The sizes of the gated delta net, the linear attention of recurrent layers."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    # The input projections are in_proj_qkvz and in_proj_ba, with rows in order of key head, and not four plain ones.
    grouped_projections: bool = False

    def split_sizes(self) -> dict[str, int]:
        return {"recurrent value heads": self.value_heads}

    def repeatable_sizes(self) -> dict[str, int]:
        return {"recurrent key heads": self.key_heads}


@dataclass(frozen=True)
class MoeConfig:
    """The sizes and the routing of a mixture of experts (MoE)."""

    layers: tuple[int, ...]  # the others have a dense MLP
    experts: int
    top_k: int
    intermediate_size: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # a token's weights sum to 1 before they are scaled
    scale: float = 1.0
    has_bias: bool = False  # it is added to the scores for choosing, and not for weighting
    # Only the experts of the best `top_groups` groups are chosen from. A group scores the sum of its best few.
    groups: int = 1
    top_groups: int = 1
    group_best: int = 1
    shared_size: int = 0  # the intermediate size of the expert that every token takes
    shared_gate: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's architecture and settings, in the same terms for every family."""

    architecture: str = ""
    model_type: str = ""
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layer_kinds: tuple[LayerKind, ...]
    rms_norm_eps: float
    activation: Literal["silu", "gelu_tanh"] = "silu"
    mlp_bias: bool = False
    norm_offset: float = 0.0  # added to the weight of every norm but the delta net's
    sandwich_norms: bool = False  # a sublayer's output is normalised too
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies a sublayer's output
    logit_scale: float = 1.0

    num_heads: int
    num_kv_heads: int
    head_dim: int  # of a query
    rotary_dim: int  # the first dimensions of a head are rotated, or with MLA the last
    attention_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    output_gate: bool = False  # q_proj holds a gate after each head
    rope: RopeConfig
    sliding_window: int | None = None  # None unless some layer uses it
    window_rope: RopeConfig | None = None  # likewise

    # The mixer of each kind of layer, as "module:class", so that reading a config imports no torch. See `mixers.py`.
    attention_layer: str = "baton.models.decoder.attention:GqaAttention"
    recurrent_layer: str | None = None
    mla: MlaConfig | None = None
    delta: GatedDeltaConfig | None = None
    moe: MoeConfig | None = None

    tie_word_embeddings: bool  # the embedding stands in for a head that the checkpoint does not store
    dtype: str | None = None
    quant_config: QuantConfig | None = None  # the checkpoint's own, whatever `--quantization` says
    renames: tuple[tuple[str, str], ...] = ()  # `re.sub` arguments that turn a stored tensor's name into Baton's
    extras: tuple[str, ...] = ()  # patterns that match the start of renamed tensors which the text model does not use

    context_length: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float] = field(default_factory=dict)

    @property
    def num_layers(self) -> int:
        return len(self.layer_kinds)

    @property
    def mixer_configs(self) -> list[MixerConfig]:
        return [value for value in vars(self).values() if isinstance(value, MixerConfig)]

    @property
    def has_recurrent_layers(self) -> bool:
        return LayerKind.RECURRENT in self.layer_kinds
