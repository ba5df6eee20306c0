"""What a service runs on and with: Compute, images, secrets and volumes."""
