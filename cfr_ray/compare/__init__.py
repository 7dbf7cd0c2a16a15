"""`cfr compare`: the method beside the papers' baselines. Nothing else in the package needs it."""
