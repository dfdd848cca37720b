"""The journal in SQL, written once for every database."""
