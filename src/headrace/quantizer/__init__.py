"""`headrace quantize`: from a float checkpoint to a compressed-tensors one."""
