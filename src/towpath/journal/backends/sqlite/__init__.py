"""What the SQL journal needs to know about SQLite."""
