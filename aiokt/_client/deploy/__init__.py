"""From a target and a Compute to a service that is ready."""
