"""The types of a flow's inputs as plain data, and checks of values against them."""
