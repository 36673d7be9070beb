"""How the agents' terms become totals, which are all that the server's side ever sees."""
