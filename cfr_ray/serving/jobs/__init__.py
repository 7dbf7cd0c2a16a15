"""Learning through the server: uploaded files, a queue of jobs, and their routes."""
