"""Objectives: what a padded batch asks the model to predict."""
