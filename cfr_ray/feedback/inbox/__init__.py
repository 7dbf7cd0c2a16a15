"""What in a log needs a person. It reads the logged features, and loads no model."""
