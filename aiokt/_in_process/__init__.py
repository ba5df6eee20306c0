"""What `kt.testing.handle` puts in place of a gateway and a pod server."""
