"""Hugging Face `datasets`: later plans of a search find what the first one has prepared.

Its cache names each file by a hash of all that went into it, so a plan with other settings can't
pick up the wrong one. Work that used the GPU isn't shared, since each plan has to count it.
"""

import os
from typing import Any

from torchkeel.base import guard, patching
from torchkeel.virtual_gpu import VirtualGpu


def install(gpu: VirtualGpu) -> None:

    @patching.wrap("datasets.builder:DatasetBuilder.download_and_prepare", optional=True)
    def prepare(original: Any, builder: Any, *args: Any, **kwargs: Any) -> Any:
        before, result = gpu.activity, original(builder, *args, **kwargs)
        if gpu.activity == before and os.path.isdir(folder := builder.cache_dir):
            guard.share([os.path.join(folder, name) for name in os.listdir(folder)])
        return result

    @patching.wrap("datasets.arrow_dataset:Dataset.map", optional=True)
    def map_(original: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        before, result = gpu.activity, original(dataset, *args, **kwargs)
        is_named_by_hand = kwargs.get("cache_file_name") or kwargs.get("new_fingerprint")
        # A worker's use of the GPU shows as an invented value, after which nothing is shared.
        if gpu.activity == before and not is_named_by_hand:
            paths = [each["filename"] for each in result.cache_files]
            guard.share([path for path in paths if os.path.basename(path).startswith("cache-")])
        return result
