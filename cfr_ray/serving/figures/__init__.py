"""What each task has taken over from the teacher, for the page and `/metrics`."""
