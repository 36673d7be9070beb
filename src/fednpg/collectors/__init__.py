"""The ways in which an agent gets its batch, and the environments that it comes from."""
