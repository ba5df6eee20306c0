"""A namespace's services and jobs, to a file and back."""
