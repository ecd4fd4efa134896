"""For `offload=True`: saved tensors wait in host memory until the backward pass needs them."""
