"""What a person may do to a run: answer, cancel, resolve, retry and migrate."""
