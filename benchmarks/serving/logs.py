"""Reads the start-up logs of real vLLM servers.

They are vLLM 0.19.0 on H100s, from https://github.com/llm-d-incubation/llm-d-planner (Apache-2.0),
pull request 205: the folder accuracy/results/v0.19.0/logs at commit d3121e05.
"""

import ast
import re
from pathlib import Path
from typing import NamedTuple

GIB = 1 << 30
_FIGURES = {
    "context": r"init memory snapshot.*? non_torch_memory=([\d.]+)GiB",
    "growth": r"non-torch forward increase memory: ([\d.]+)GiB",
    "weights": r"weights memory: ([\d.]+)GiB",
    "activation": r"torch peak memory increase: ([\d.]+)GiB",
    "graphs": r"CUDA graph pool memory: ([\d.]+) GiB \(actual\)",
}


class Log(NamedTuple):
    model: str
    options: dict
    sizes: dict  # in bytes, by the keys of _FIGURES
    tokens: int
    graph_pool: float  # the first and largest capture, whose memory the others reuse
    graph_shapes: int

    @property
    def cards(self):
        return self.options.get("tensor_parallel_size", 1)

    @property
    def is_llama(self):
        return "llama" in self.model.lower()


def read_logs(folder):
    """Those of servers that started, without the pipelines, which a plan refuses."""
    for path in sorted(Path(folder).glob("*.log")):
        text = path.read_text(errors="replace")
        if "FAILED" in path.name or "'pipeline_parallel_size'" in _find("args: (.*)", text):
            continue
        options = ast.literal_eval(_find("non-default args: (.*)", text))
        options.pop("model_tag")
        yield Log(
            options.pop("model"),
            options,
            {name: float(_find(pattern, text)) * GIB for name, pattern in _FIGURES.items()},
            int(_find(r"GPU KV cache size: ([\d,]+)", text).replace(",", "")),
            float(_find(r"PIECEWISE CUDA graph memory: ([\d.]+) MiB first", text)) * 2**20,
            sum(map(int, re.findall(r"=(\d+) ", _find("Profiling CUDA graph memory(.*)", text)))),
        )


def _find(pattern, text):
    return re.search(pattern, text)[1]
