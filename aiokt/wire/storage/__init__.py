"""Files on disk: blobs, manifests, and writes that a crash cannot tear."""
