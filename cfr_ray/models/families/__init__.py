"""What differs between backbones, with one file for each family."""
