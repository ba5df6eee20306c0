"""Frames, and the channel that carries them. No I/O."""
