"""The step loop, what builds it, and the clients through which it is reached. It speaks token ids."""
