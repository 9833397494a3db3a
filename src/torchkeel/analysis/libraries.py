"""All that the analysis knows of libraries other than PyTorch: patterns for "file:function".

It lies here, and not in `adapters`, because snapshots are read without those, and without torch.
"""

DOWNLOADED_CODE = r"/transformers_modules/"  # a library's, though it is not installed
LOADS_A_MODEL = (
    r":(from_pretrained|load_model)$"
    r"|transformers/(core_model_loading\.py:|modeling_utils\.py:_?load_\w+$)"
)
RUNS_A_MODEL = r":(training_step|compute_loss)$"
MAKES_A_KV_CACHE = r"transformers/cache_utils\.py:"
