"""From tokens on disk to shuffled, packed batches."""
