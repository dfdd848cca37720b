"""Studio's pages. They only read: every action goes through the API."""
