"""Where the stages run: Ray, its workers and resources, the cache and locks."""
