"""From a recipe to a bundle, and its evaluation."""
