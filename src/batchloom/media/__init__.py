"""Clips and pictures to the inputs of speech and vision models."""
