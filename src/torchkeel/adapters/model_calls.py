"""What a plan knows of libraries' code, to skip in the loops around a model and never within."""

# The functions that run a model as a whole: the end of a file's name, and a function in it.
# The model is that function's variable `model`, `fn` or `self`.
MODEL_CALLS = (
    ("torch/nn/modules/module.py", "_wrapped_call_impl"),
    ("torch/_dynamo/eval_frame.py", "compile_wrapper"),
    ("torch/cuda/graphs.py", "replay"),
    ("torchkeel/adapters/generation.py", "decode"),  # which shortens its own loop
)
PROGRESS_BARS = ("/tqdm.py",)  # their conditions follow the clock, so they are not read
