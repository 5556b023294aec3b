"""Attacks on models of pixels in [0, 1]."""
