"""Runs a program on a virtual GPU, keeps it from harming files, and says whether it fits.

`supervisor` starts the program and outlives it. `inside` runs in each of its Python processes, and
sends back `messages`. `guard` watches over files, and `verdict` judges what came back.
"""
