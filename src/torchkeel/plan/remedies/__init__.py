"""Says how far a job is from fitting, and finds the changes that make it fit by planning them.

shortfall.py  what the peak is made of, and which kinds of change could matter
chooser.py    which changes to plan next
finder.py     plans them

What can be changed in a program, and how, is known to `adapters.remedies`.
"""
