"""The back end for GPUs and other torch devices. Nothing imports it unless it is chosen."""
