"""Services declared in a file, by decorators or in YAML, and making the gateway match them."""
