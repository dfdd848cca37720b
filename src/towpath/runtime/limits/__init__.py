"""What holds a ready task back or moves it ahead: pools, breakers and priorities."""
