"""Files: how they are written safely, the format of arrays, and earlier formats."""

from fednpg.storage.version_1 import (
    checkpoints_late,
    earlier_identities,
    is_from_a_run,
    migrated_config,
)
from fednpg.storage.version_3 import RETIRED, without_retired

__all__ = [
    "RETIRED",
    "checkpoints_late",
    "earlier_identities",
    "is_from_a_run",
    "migrated_config",
    "without_retired",
]
