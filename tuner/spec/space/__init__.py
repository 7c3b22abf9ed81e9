"""The search space, and the configs that its points give."""
