"""The protocol: messages and their codec, an agent, and the server that drives agents."""
