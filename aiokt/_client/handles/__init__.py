"""What `kt.fn`, `kt.cls`, `kt.asgi` and `kt.app` give."""
