"""Compares plans of vLLM servers with real ones. Run it in an environment with vLLM 0.19.

python benchmarks/serving/check.py memory LOGS [PATTERN]
python benchmarks/serving/check.py time LLMSERVINGSIM [PATTERN]

logs.py says where LOGS is from. LLMSERVINGSIM is a clone of
https://github.com/casys-kaist/LLMServingSim (MIT) at 5daddb21, which timed 300 requests on each
card. PATTERN is a regular expression that chooses among the rows. Each plan takes about a minute.
"""

import json
import re
import statistics
import sys
import tempfile
from pathlib import Path

from logs import GIB, read_logs
from models import MODELS, write_config

from torchkeel.plan.api import make_plan

CARDS = {"RTX4090": "rtx-4090", "RTXPRO6000": "rtx-pro-6000"}


def plan_server(model, card, options, requests=None):
    flags = [
        f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        + f"={value}" * (not isinstance(value, bool))
        for name, value in options.items()
        if value is not None
    ]
    with tempfile.TemporaryDirectory() as folder:
        write_config(model, Path(folder))
        plan = make_plan(["--", "vllm", "serve", folder, *flags], card, requests=requests)
    if not plan.fits:
        print(f"| {model} | {plan.verdict.value}: {plan.reasons[0].text}")
    return plan.server if plan.fits else None


def compared(real, planned, digits=0):
    return f"{real:,.{digits}f} / {planned:,.{digits}f} ({planned / real - 1:+.1%})"


def check_memory(folder, pattern):
    print("| Real / planned | Weights | Activations | Graphs | Cache tokens |")
    for log in read_logs(folder):
        usual = ("gpu_memory_utilization", "enable_prefix_caching")
        label = " ".join(
            [log.model, *(f"{k}={v}" for k, v in log.options.items() if k not in usual)]
        )
        if log.model not in MODELS or not re.search(pattern, label):
            continue
        if server := plan_server(log.model, "h100-80gb", log.options):
            planned = server.weights_bytes, server.activation_bytes, server.graph_bytes
            real = (log.sizes[name] for name in ("weights", "activation", "graphs"))
            cells = [f"{a / GIB:.2f} / {b / GIB:.2f}" for a, b in zip(real, planned, strict=True)]
            cells.append(compared(log.tokens, server.kv_cache_tokens))
            print("|", " | ".join([label, *cells]), "|", flush=True)


def check_time(clone, pattern):
    print("| Real / planned | Mean first token, s | Mean between tokens, ms | Tokens a second |")
    for path in sorted(Path(clone).glob("bench/examples/*/*/vllm/meta.json")):
        meta, card = json.loads(path.read_text()), CARDS[path.parts[-4]]
        options = meta["engine_kwargs"]
        label = f"{(model := options.pop('model'))} {card}"
        if model not in MODELS or not re.search(pattern, label):
            continue
        with tempfile.NamedTemporaryFile("w") as trace:
            for request in _lines(Path(clone, meta["dataset_path"])):
                print(json.dumps(_as_timed_trace(request)), file=trace, flush=True)
            server = plan_server(model, card, options, trace.name)
        if not server:
            continue
        real, load = _lines(path.with_name("requests.jsonl")), server.load
        first = statistics.fmean(each["first_token_ts"] - each["queued_ts"] for each in real)
        decoding = sum(each["last_token_ts"] - each["first_token_ts"] for each in real)
        tokens = sum(each["output_toks"] for each in real)
        span = max(each["last_token_ts"] for each in real) - min(each["queued_ts"] for each in real)
        gap = load.between_tokens_seconds.mean
        cells = [
            compared(first, load.first_token_seconds.mean, 1),
            compared(1000 * decoding / (tokens - len(real)), 1000 * gap, 1),
            compared(tokens / span, load.output_tokens_per_second),
        ]
        if cache := meta.get("kv_cache"):
            cells.append(
                f"cache tokens: {compared(cache['num_kv_tokens'], server.kv_cache_tokens)}"
            )
        print("|", " | ".join([label, *cells]), "|", flush=True)


def _lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def _as_timed_trace(request):
    tokens = request["input_tok_ids"]
    return {
        "timestamp": request["arrival_time_ns"] / 1e9,
        "input_length": request["input_toks"],
        "output_length": request["output_toks"],
        "hash_ids": [hash(tuple(tokens[at : at + 16])) for at in range(0, len(tokens), 16)],
    }


if __name__ == "__main__":
    kind, data, chosen, *_ = *sys.argv[1:], ""
    {"memory": check_memory, "time": check_time}[kind](data, chosen)
