"""From a canonical adapter to this rank's share of it, packed as the pool holds it."""
