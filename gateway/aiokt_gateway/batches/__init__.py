"""Batches: maps whose driver is the gateway. To routing and to pods, each is a client that can resume."""
