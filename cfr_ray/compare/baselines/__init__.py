"""The methods that `compare` measures. Each is one file, and one line in `table`."""
