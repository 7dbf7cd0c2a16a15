"""Who is calling, and what their key lets them reach."""
