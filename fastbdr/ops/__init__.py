"""The threshold rule and the fused losses, on ndarrays and tensors."""
