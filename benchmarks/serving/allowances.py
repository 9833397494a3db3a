"""Derives the figures of adapters/vllm/allowances.py from the Llama logs, and checks the others.

python benchmarks/serving/allowances.py LOGS    (see logs.py for that folder)
"""

import statistics
import sys

from logs import read_logs

MIB = 1 << 20
LAYERS = {"7b": 32, "8b": 32, "70b": 80}  # Llama 4 has experts, and so other kernels
KERNELS_PER_LAYER = (
    10  # that a plan captures for a Llama layer: 4 products, 2 of attention, 4 fused
)


def main(folder):
    logs = list(read_logs(folder))
    print(f"{len(logs)} logs, of which {sum(log.is_llama for log in logs)} are of Llama models")
    for name, is_parallel in (("ONE_CARD", False), ("TENSOR_PARALLEL", True)):
        group = [log for log in logs if (log.cards > 1) == is_parallel]
        for figure in ("context", "growth"):
            fitted = [log.sizes[figure] / MIB for log in group if log.is_llama]
            others = [log.sizes[figure] / MIB for log in group if not log.is_llama]
            print(
                f"{name} {figure}: {statistics.median(fitted):.0f} MiB, the median of "
                f"{len(fitted)} ({min(fitted):.0f} to {max(fitted):.0f}). "
                f"The {len(others)} others took {min(others):.0f} to {max(others):.0f}."
            )
    per_kernel = [
        (log.sizes["graphs"] - log.graph_pool) / (log.graph_shapes * layers * KERNELS_PER_LAYER)
        for log in logs
        for size, layers in LAYERS.items()
        if log.is_llama and f"-{size}" in log.model.lower() and "Llama-4" not in log.model
    ]
    print(
        f"GRAPH_BYTES_PER_KERNEL: {statistics.median(per_kernel):.0f}, the median of "
        f"{len(per_kernel)} ({min(per_kernel):.0f} to {max(per_kernel):.0f})"
    )


if __name__ == "__main__":
    main(sys.argv[1])
