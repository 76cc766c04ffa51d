"""The settings of an MoE router."""

from dataclasses import dataclass
from typing import Literal

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class Routing:
    """MoE routing settings: how a token's logits choose its experts and weigh them."""

    top_k: int
    scoring: Scoring
    normalize: bool  # a token's weights sum to 1 before they are scaled
    scale: float
    # Experts form equal, consecutive groups, of which only the best `top_groups` are chosen from.
    groups: int
    top_groups: int
    group_best: int  # a group is ranked by the sum of this many of its best experts
    shared: bool = False  # every token also goes to a shared expert, whose id follows the others'
