"""An agent, the server that drives agents, and the messages between them.

Start with `round.py`, which has one iteration from both sides.
"""
