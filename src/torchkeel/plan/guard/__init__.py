"""Keeps a planned program from harming files.

`syscalls` sees each change before it happens (`audit` where the kernel won't help), `ledger` allows
or forbids it, and `leftovers` removes invented weights afterwards.
"""
