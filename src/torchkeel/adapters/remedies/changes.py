"""A change that might make a job fit, and a rough idea of what it saves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from torchkeel.adapters.remedies.edits import Edit


class Code(str, Enum):
    """From the least harmful to the most."""

    EXPANDABLE_SEGMENTS = "expandable_segments"
    MEMORY_SHARE = "memory_share"
    NO_GRAD = "no_grad"
    ATTENTION = "attention"
    FUSED_OPTIMIZER = "fused_optimizer"
    CHECKPOINTING = "checkpointing"
    CHUNKED_LOSS = "chunked_loss"
    TILING = "tiling"
    OFFLOAD = "offload"
    SMALLER_BATCH = "smaller_batch"
    AUTOCAST = "autocast"
    HALF_WEIGHTS = "half_weights"
    OPTIMIZER_8BIT = "optimizer_8bit"
    CACHE_8BIT = "cache_8bit"
    QUANTIZE = "quantize"
    SHORTER_INPUT = "shorter_input"
    SHARD = "shard"


class Effect(str, Enum):
    """How a program's results change."""

    NONE = "none"
    ROUNDING = "rounding"
    RESULTS = "results"  # what is learnt, or generated


class Part(str, Enum):
    """The parts of a peak that different changes act on."""

    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    OPTIMIZER_SCRATCH = "the optimizer's temporaries"
    ACTIVATIONS = "activations"
    ATTENTION = "attention scores"
    LOSS = "the loss"
    DECODING = "the autoencoder's work"
    TEMPORARIES = "temporaries"
    KV_CACHE = "the KV cache"
    GATHERED = "gathered results"
    OTHER = "tensors outside the model"
    FRAGMENTS = "fragmentation"


STATE = (Part.PARAMETERS, Part.GRADIENTS, Part.OPTIMIZER_STATE, Part.OPTIMIZER_SCRATCH)
_WORK = (Part.ACTIVATIONS, Part.ATTENTION, Part.LOSS, Part.DECODING, Part.TEMPORARIES)
PER_SAMPLE = (*_WORK, Part.KV_CACHE, Part.OTHER)

# The share of each part that a change leaves. These guesses only choose what to plan, so they are
# hopeful: no figure that a user sees comes from them.
USUALLY_LEAVES: dict[Code, Mapping[Part, float]] = {
    Code.EXPANDABLE_SEGMENTS: {Part.FRAGMENTS: 0.1},
    Code.NO_GRAD: {Part.ACTIVATIONS: 0.05, Part.ATTENTION: 0.2, Part.GATHERED: 0.05},
    Code.ATTENTION: {Part.ATTENTION: 0.02},
    Code.FUSED_OPTIMIZER: {Part.OPTIMIZER_SCRATCH: 0},
    Code.CHECKPOINTING: {Part.ACTIVATIONS: 0.1, Part.ATTENTION: 0.1},
    Code.CHUNKED_LOSS: {Part.LOSS: 0.05},
    Code.TILING: {Part.DECODING: 0.1},
    Code.OFFLOAD: {Part.PARAMETERS: 0.1, Part.GATHERED: 0},
    Code.SMALLER_BATCH: dict.fromkeys(PER_SAMPLE, 0.25),
    Code.AUTOCAST: {Part.ACTIVATIONS: 0.6, Part.TEMPORARIES: 0.6},
    Code.HALF_WEIGHTS: dict.fromkeys((*STATE, *_WORK, Part.KV_CACHE), 0.5),
    Code.OPTIMIZER_8BIT: {Part.OPTIMIZER_STATE: 0.25, Part.OPTIMIZER_SCRATCH: 0},
    Code.QUANTIZE: {Part.PARAMETERS: 0.3},
    Code.SHORTER_INPUT: dict.fromkeys(PER_SAMPLE, 0.5),
    Code.SHARD: dict.fromkeys(STATE, 0.25),
    Code.MEMORY_SHARE: {},  # these two are for servers, whose changes are all planned
    Code.CACHE_8BIT: {},
}


@dataclass(frozen=True)
class Change:
    code: Code
    summary: str  # a few words for a table's cell
    effect: Effect
    edits: tuple[Edit, ...]
    leaves: Mapping[Part, float] | None = field(default=None, compare=False)  # if not the usual

    def share_left(self, part: Part) -> float:
        return (self.leaves or USUALLY_LEAVES[self.code]).get(part, 1)


def shorter_input(summary: str, share: float, *edits: Edit) -> Change:
    """`share` is that of a sample's tokens or pixels."""
    leaves = dict.fromkeys(PER_SAMPLE, share) | {Part.ATTENTION: share**2}
    return Change(Code.SHORTER_INPUT, summary, Effect.RESULTS, edits, leaves)
