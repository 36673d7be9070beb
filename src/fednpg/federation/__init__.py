"""An agent, the server that drives agents, and the messages between them."""
