"""What the client shows on, and reads from, this process's terminal."""
