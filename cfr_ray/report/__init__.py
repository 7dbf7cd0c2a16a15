"""`report`: a release as one self-contained HTML page."""
