"""Methods that train the robust student, one a file."""
