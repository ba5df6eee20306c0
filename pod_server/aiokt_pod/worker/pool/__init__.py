"""A pool's worker. It runs no code of anyone's: each call goes on to a process that has its snapshot."""
