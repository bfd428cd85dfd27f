"""One model on several processes: who has what, and the workers that run it."""
