"""Measures on the user's data what a recipe would otherwise assume. It reads no target label."""
