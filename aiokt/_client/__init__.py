"""The client: connections to a gateway, and the handles that call through them."""
