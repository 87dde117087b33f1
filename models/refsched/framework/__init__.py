"""The scheduling framework: what a plugin implements, and what calls it."""
