"""Reading a run back from the journal, with none of the user's code."""
