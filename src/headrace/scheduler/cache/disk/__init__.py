"""The prefix cache on disk, behind the one in memory. tier.py is what the cache manager sees of it."""
