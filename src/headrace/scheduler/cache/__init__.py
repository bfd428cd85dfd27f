"""What running sequences hold of the back end's memory: the manager, and a file for each kind of cache."""
