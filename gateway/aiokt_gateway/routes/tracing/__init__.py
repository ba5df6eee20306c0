"""The spans of HTTP requests. Their callers take none back, so the gateway exports them."""
