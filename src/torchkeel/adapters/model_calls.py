"""The functions that run a model as a whole. A plan skips in the loops around them, never within.

Each is the end of a file's name and the name of a function in it. The model is that function's
variable `model`, `fn` or `self`.
"""

MODEL_CALLS = (
    ("torch/nn/modules/module.py", "_wrapped_call_impl"),
    ("torch/_dynamo/eval_frame.py", "compile_wrapper"),
    ("torch/cuda/graphs.py", "replay"),
    ("torchkeel/adapters/generation.py", "decode"),  # which shortens its own loop
)
