"""Where agents run: local processes, a Ray cluster, or separate sites."""
