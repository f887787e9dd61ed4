"""Reach a model: providers, their errors, limits and prices, and the local model."""
