"""The engine for agents with separate owners, whose sites dial one server over gRPC and mutual TLS.

The server's side is `engine` and `hub`, and a site's side is `dial` and `conditions`. Both sides
use `wire`, `credentials` and `signed_keys`.
"""

import os

# gRPC stays silent, because we report each failure once, in our own words.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
