"""The hash behind cache keys and file checksums."""

import hashlib
import json


def compute_hash(*parts: object) -> str:
    """Return 24 hex digits of the SHA-256 of ``parts``, each bytes or JSON-serializable."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(
            part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        )
    return hasher.hexdigest()[:24]
