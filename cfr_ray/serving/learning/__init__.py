"""What the pages need in order to teach the agent, beyond files and fine-tuning jobs."""
