"""What a program asks of a card, in terms that hold for every card."""

from typing import Literal, NamedTuple

Precision = Literal["float64", "float32", "tf32", "float16", "bfloat16", "float8", "int8"]
ITEM_BYTES = {
    "float64": 8,
    "float32": 4,
    "tf32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8": 1,
    "int8": 1,
}

Pattern = Literal[
    "vectorized",  # elementwise, on dense tensors of one layout and type
    "strided",  # elementwise, with an offset to compute for each element
    "reduction",
    "softmax",
    "layer_norm",
    "layer_norm_backward",
    "batch_norm",
    "batch_norm_training",
    "batch_norm_backward",
    "pooling",
    "pooling_backward",
    "gather",
    "scatter",
    "sort",
    "foreach",
    "fused",  # written by Inductor or by hand
]


class Sweep(NamedTuple):
    """A kernel that does little arithmetic for the bytes that it reads and writes."""

    nbytes: int
    elements: int = 0
    pattern: Pattern = "fused"


class Product(NamedTuple):
    """`batch` products of a rows x depth matrix with a depth x columns one."""

    rows: int
    columns: int
    depth: int
    precision: Precision
    batch: int = 1
    is_aligned: bool = True  # whether every row of the matrices starts at a multiple of 16 bytes

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.rows * self.columns * self.depth


class Convolution(NamedTuple):
    """One pass: the result, the input's gradient or the weight's gradient."""

    direction: Literal["forward", "input", "weight"]
    input_positions: int  # the batch times the input's height and width
    output_positions: int
    input_channels: int
    output_channels: int
    taps: int  # the filter's height times its width
    groups: int
    precision: Precision
    is_channels_last: bool

    @property
    def flops(self) -> int:
        channels = self.input_channels * self.output_channels // self.groups
        return 2 * self.output_positions * channels * self.taps


class Attention(NamedTuple):
    kernel: Literal["flash", "cudnn", "efficient"]
    is_backward: bool
    heads: int  # of the queries, over the whole batch
    key_heads: int
    queries: int
    keys: int
    width: int  # the mean of a key's and a value's
    precision: Precision
    density: float = 1.0  # the share of the scores that a causal mask or a window keeps

    @property
    def flops(self) -> int:
        """The backward pass makes the scores again, and takes two gradients of each product."""
        products = 5 if self.is_backward else 2
        return int(2 * products * self.heads * self.queries * self.keys * self.width * self.density)


class Arithmetic(NamedTuple):
    """A kernel of which only the totals are known."""

    flops: int
    nbytes: int
    precision: Precision
    is_attention: bool = False


class Transfer(NamedTuple):
    nbytes: int
    route: Literal["pinned", "pageable", "peer"]


class Exchange(NamedTuple):
    """A collective. `nbytes` is the larger of one rank's input and output."""

    pattern: Literal["all_reduce", "all_gather", "all_to_all", "send"]
    nbytes: int
    ranks: int
    nodes: int


Work = Sweep | Product | Convolution | Attention | Arithmetic | Transfer | Exchange
Caller = Literal["operator", "inductor", "triton", "collective", "graph", "replayed"]


class Task(NamedTuple):
    """One call of the host, and the kernels that it puts on a stream."""

    device: int
    stream: int
    name: str
    work: tuple[Work, ...]
    caller: Caller = "operator"
    is_backward: bool = False
    listed_tensors: int = 0  # in the lists of a foreach operator, which the host goes through
    is_guess: bool = False  # nothing but its arguments told us what it does
    times: int = 1  # how many such calls it stands for
    python_seconds: float = 0  # of a library's own code, which the host runs first


class Order(NamedTuple):
    """A stream records a marker or waits for it, or the host waits."""

    device: int
    stream: int
    action: Literal[
        "record", "stream_wait", "wait_for_device", "wait_for_stream", "wait_for_marker"
    ]
    marker: int = 0


Entry = Task | Order
