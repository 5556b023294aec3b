"""Methods that pre-train the teacher, one a file."""
