"""Files in, checked samples out. Imports neither torch, Ray nor MLflow."""
