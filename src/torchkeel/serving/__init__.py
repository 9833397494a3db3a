"""What is true of any model server: its requests, a run under load, and the result.

It knows no engine and imports no torch. An engine's adapter supplies the scheduler.
"""
