"""What only distributed services need: members, ranks and restarts."""
