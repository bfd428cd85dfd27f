"""Several engines of one model behind one client, which moves requests from those that die."""
