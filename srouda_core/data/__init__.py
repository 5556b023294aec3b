"""Domains, splits, shards and batched augmentation."""
