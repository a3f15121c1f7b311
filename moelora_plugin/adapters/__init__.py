"""From an adapter's file to factors packed for the pool."""
