"""How XLA's code calls a kernel on the CPU. JAX has it as experimental, so it may go."""

try:
    from jax.experimental.buffer_callback import buffer_callback

    on_buffers, EXISTS = buffer_callback, True
except ImportError:
    EXISTS = False
