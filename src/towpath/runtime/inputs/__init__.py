"""Reading the types of inputs from annotations, and keeping converted inputs stable."""
