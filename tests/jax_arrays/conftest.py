import pytest


@pytest.fixture
def xla_compiles():
    """A list that grows with each program that JAX compiles."""
    from jax import monitoring

    seen = []

    def listener(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    monitoring.register_event_duration_secs_listener(listener)
    yield seen
    monitoring.unregister_event_duration_listener(listener)
