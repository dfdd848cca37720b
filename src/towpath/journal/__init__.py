"""The journal: where events are kept, who may add to them, and how they are read back."""
