"""`ModelConfig`: the architecture of a model, into which each family translates its config.json."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal, Self

from baton.layers.quantization.formats import QuantConfig
from baton.models.hf_config import RopeConfig
from baton.parallel.topology import ParallelRank


class LayerKind(StrEnum):
    """The kind of a layer's cache: the KV cache of all tokens or of a sliding window, or a recurrent state."""

    FULL = "full"
    WINDOW = "window"
    RECURRENT = "recurrent"


class MixerConfig:
    """The sizes of a family's own mixer. The front end, which has no torch, checks a topology against them."""

    def split_sizes(self) -> dict[str, int]:
        """The counts that the ranks of an attention group must divide, by the name that a refusal gives each."""
        return {}

    def repeatable_sizes(self) -> dict[str, int]:
        """The counts that may also be replicated, as KV heads are, if they divide the number of ranks."""
        return {}

    def for_predictor(self) -> Self:
        """The sizes of the model's MTP layer, which is numbered 0."""
        return self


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
class IndexerConfig(MixerConfig):
    """The sizes of sparse attention's indexer, which chooses the `top_k` keys that a query attends to."""

    heads: int
    dim: int
    top_k: int
    layers: tuple[int, ...]  # those that have one
    interleaved: bool  # as for MLA

    def for_predictor(self) -> Self:
        return replace(self, layers=(0,))


@dataclass(frozen=True)
class CompressionConfig(MixerConfig):
    """The sizes of compressed attention. Its heads' results are projected in groups, each to a low rank."""

    ratios: tuple[int, ...]  # for each layer, the tokens in a compressed key; 0 if it has only its window
    query_rank: int
    output_groups: int
    output_rank: int

    def repeatable_sizes(self) -> dict[str, int]:
        return {"output groups": self.output_groups}

    def for_predictor(self) -> Self:
        return replace(self, ratios=(0,))


@dataclass(frozen=True)
class HyperConfig:
    """The settings of hyper-connections, which keep several residual streams."""

    streams: int
    iterations: int  # of Sinkhorn's
    eps: float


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
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    normalize: bool = True  # a token's weights sum to 1 before they are scaled
    scale: float = 1.0
    has_bias: bool = False  # it is added to the scores for choosing, and not for weighting
    # Only the experts of the best `top_groups` groups are chosen from. A group scores the sum of its best few.
    groups: int = 1
    top_groups: int = 1
    group_best: int = 1
    shared_size: int = 0  # the intermediate size of the expert that every token takes
    shared_gate: bool = False
    swiglu: tuple[float, float, float] | None = None  # the limit, alpha and up_offset of a clamped one
    has_linear_biases: bool = False  # in the router's and the experts' GEMMs
    interleaved: bool = False  # the stored gate and up rows alternate, and plain stacks are transposed
    hashed_layers: tuple[int, ...] = ()  # they take a token's experts from a table by its id


@dataclass(frozen=True)
class BlockConfig:
    """How a diffusion model or a block draft generates: it fills in a block of tokens that see each other."""

    size: int
    mask_token: int  # stands for each token that is still missing
    causal_kinds: tuple[LayerKind, ...] = ()  # in such layers, a token sees only those before it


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
    qk_norm_spans_heads: bool = False
    has_sinks: bool = False  # each head has a logit that joins its softmax without a value
    output_gate: bool = False  # q_proj holds a gate after each head
    fused_qkv: bool = False  # one stored matrix, qkv_proj, has the queries, the keys and the values
    rope: RopeConfig
    sliding_window: int | None = None  # None unless some layer uses it
    window_rope: RopeConfig | None = None  # likewise

    # The mixer of each kind of layer, as "module:class", so that reading a config imports no torch. See `mixers.py`.
    attention_layer: str = "baton.models.decoder.attention:GqaAttention"
    recurrent_layer: str | None = None
    mla: MlaConfig | None = None
    indexer: IndexerConfig | None = None
    compression: CompressionConfig | None = None
    delta: GatedDeltaConfig | None = None
    moe: MoeConfig | None = None
    hyper: HyperConfig | None = None
    blocks: BlockConfig | None = None
    stage_starts: tuple[int, ...] | None = None  # the layers at which a pipeline stage may begin, if not all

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
    def block_tokens(self) -> int:
        return 1 if self.blocks is None else self.blocks.size

    @property
    def streams(self) -> int:
        return 1 if self.hyper is None else self.hyper.streams

    @property
    def residual_size(self) -> int:
        """The width of what one layer hands to the next."""
        return self.streams * self.hidden_size

    def stage_layers(self, rank_info: ParallelRank) -> range:
        """A pipeline stage's layers. It begins as near to its even share as it may, and leaves room for the others."""
        allowed, stages, starts = self.stage_starts or range(self.num_layers), rank_info.topology.pp, [0]
        for stage in range(1, stages):
            choices = [layer for layer in allowed[: len(allowed) - (stages - 1 - stage)] if layer > starts[-1]]
            starts.append(min((abs(layer - stage * self.num_layers // stages), layer) for layer in choices)[1])
        return range(starts[rank_info.stage], [*starts, self.num_layers][rank_info.stage + 1])

    @property
    def mixer_configs(self) -> list[MixerConfig]:
        return [value for value in vars(self).values() if isinstance(value, MixerConfig)]

    @property
    def has_recurrent_layers(self) -> bool:
        return LayerKind.RECURRENT in self.layer_kinds
