"""The log of requests and feedback that `serve.log` turns on."""
