"""One folder for each vendor, named as `Platform.vendor` is. Each has two modules.

`surface` is what the program sees. Its `bindings(gpu)` go into `torch._C` while torch is importing
itself, and its `patch(gpu)` runs once torch is whole.

`kernels` enters the vendor's rules in the registry, over NVIDIA's, and has a `VENDOR`: see
kernels/vendor.py.
"""
