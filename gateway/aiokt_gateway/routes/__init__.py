"""The ways in: the channel, plain HTTP, and who may use them."""
