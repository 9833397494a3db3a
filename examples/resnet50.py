"""ResNet-50 inference on the CPU: an ordinary program that knows nothing of torchkeel.

The weights are random, so nothing is downloaded.
"""

import hashlib
import resource
import statistics
import time

import torch
from transformers import ResNetConfig, ResNetForImageClassification

BATCH_SIZE, STEPS = 16, 6

torch.manual_seed(0)
model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()
images = torch.randn(BATCH_SIZE, 3, 224, 224)

seconds = []
with torch.inference_mode():
    for _ in range(STEPS):
        started = time.perf_counter()
        logits = model(images).logits
        seconds.append(time.perf_counter() - started)

usage = resource.getrusage(resource.RUSAGE_SELF)
print(f"{BATCH_SIZE / statistics.median(seconds):.1f} images per second")
print(f"{usage.ru_minflt:,} page faults, {usage.ru_maxrss // 1024} MiB of peak RSS")
print(f"digest of the result: {hashlib.sha256(logits.numpy().tobytes()).hexdigest()[:16]}")
