"""Tokens that are limited to some services: their rate, and what their calls may ask for."""
