"""Backbones, the classifier and its checkpoint format."""
