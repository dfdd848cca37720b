"""What a user may declare about failure and size, and the decisions that follow from it."""
