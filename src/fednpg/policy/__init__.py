"""The policy: its spaces, network, normaliser and file."""
