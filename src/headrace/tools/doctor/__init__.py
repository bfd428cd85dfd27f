"""`headrace doctor`: what this machine is, how fast it runs the kernels, and whether it gives the pinned bits."""
