"""The graph that the tracer builds and the backends compile."""
