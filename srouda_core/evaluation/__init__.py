"""Accuracy under attack, with the evidence for it."""
