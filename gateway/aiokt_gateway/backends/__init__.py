"""Where pods run: as processes on this machine, or on Kubernetes."""
