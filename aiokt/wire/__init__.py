"""All that crosses a process: frames, the channel, codecs, errors and the service spec."""
