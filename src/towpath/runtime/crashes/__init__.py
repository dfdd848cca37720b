"""Finding the code that kills its process, so that it cannot do so for ever."""
