"""`label`: having the teacher answer a file of questions or images. Start at `steps.py`."""
