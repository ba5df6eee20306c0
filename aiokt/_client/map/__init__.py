"""Many calls over lazy inputs."""
