"""A server's log of requests and feedback, and the inbox that sorts it for a person."""
