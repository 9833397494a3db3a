"""Streams on the CPU: ordered queues of whole callables, each with a worker thread of its own."""
