"""`evaluate`: on the stored test rows, on new files, or over learning orders."""
