"""The backends that can hold a journal: memory, SQLite and PostgreSQL."""
