"""Hypothesis settings under which neither chance nor a busy machine decides a test."""

from hypothesis import HealthCheck, settings

seeded = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
